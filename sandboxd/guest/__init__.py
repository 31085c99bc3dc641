"""What runs inside the confinement: one small process that starts commands and touches files.

It uses the standard library only, and little of that: every idle session holds a copy, and a container's
own interpreter may have to run it. Everything is imported before confinement, since afterwards the
library may be out of reach.
"""
