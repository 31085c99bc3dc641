"""`without_getfd.py PROGRAM...` runs a program with pidfd_getfd refused, as Docker's default filter does."""

import errno
import os
import sys

import pyseccomp

if __name__ == "__main__":
    rules = pyseccomp.SyscallFilter(pyseccomp.ALLOW)
    rules.add_rule(pyseccomp.ERRNO(errno.EPERM), "pidfd_getfd")
    rules.load()
    os.execvp(sys.argv[1], sys.argv[1:])
