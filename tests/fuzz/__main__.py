"""Coverage-guided fuzzing: `make fuzz`, or `python -m tests.fuzz TARGET [libFuzzer's flags]`."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["webhook"]):
    from tests.fuzz.targets import TARGETS

target, load_seeds = TARGETS[sys.argv[1]]
corpus_directory = Path(".tools/fuzz") / sys.argv[1]
corpus_directory.mkdir(parents=True, exist_ok=True)
for index, seed in enumerate(load_seeds()):
    (corpus_directory / f"seed-{index}").write_bytes(seed)
flags = ["-timeout=5", "-print_final_stats=1", f"-artifact_prefix={corpus_directory}-", *sys.argv[2:]]
atheris.Setup([sys.argv[0], *flags, str(corpus_directory)], atheris.instrument_func(target))
atheris.Fuzz()
