"""`python -m tests.endurance.fuzz PARSER [SECONDS]` runs atheris on one of `parsers`."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["sandboxd", "h11"]):
    from tests.endurance import parsers

parser, seconds = getattr(parsers, sys.argv[1]), sys.argv[2] if sys.argv[2:] else 60
corpus = Path(tempfile.mkdtemp(prefix="corpus-"))
for number, seed in enumerate(parsers.SEEDS[parser]):
    (corpus / str(number)).write_bytes(seed)
flags = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}/", "-verbosity=0", "-print_final_stats=1"]
atheris.Setup([sys.argv[0], str(corpus), *flags], parser)
atheris.Fuzz()
