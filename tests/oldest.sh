#!/usr/bin/env bash
# Tests the built wheel on the newest Python at hand, with the oldest release of every dependency that pyproject.toml
# allows and that has a wheel for that Python. Arguments go to pytest, in place of the usual choice of tests.
# The first run downloads a CUDA build of torch, about 3 GB, into a cache outside the tree.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
home=${XDG_CACHE_HOME:-$HOME/.cache}/draft-distill/oldest
export UV_CACHE_DIR=$home/downloads
unset PYTHONPATH

versions=$(pyenv versions --bare 2>/dev/null | paste -sd:) || true  # pyenv hides the ones that are not selected
for name in ${PYTHON:-python3.14 python3.13 python3.12}; do
  python=$(PYENV_VERSION=$versions "$name" -c 'import sys; print(sys.executable)' 2>/dev/null) && break
done
[[ $python ]] || { echo "Error: there is no Python 3.12 or newer. Name one with PYTHON=/path/to/python." >&2 && exit 2; }

uv=$home/tools/bin/uv  # pip cannot choose the oldest releases
"$uv" --version &>/dev/null || { "$python" -m venv --clear "$home/tools" && "$home/tools/bin/pip" install --quiet uv; }
"$uv" venv --quiet --clear --python "$python" "$home/env"
# shellcheck disable=SC1091
source "$home/env/bin/activate"
"$uv" pip install --quiet --resolution lowest-direct --only-binary :all: --no-binary deepspeed \
  --requirements "$root/pyproject.toml" --extra deepspeed --extra lora --extra quantize --extra wandb
"$uv" build --quiet --clear --out-dir "$home/dist" "$root"  # the wheel, by way of the source distribution
"$uv" pip install --quiet --no-deps "$home"/dist/*.whl
"$uv" pip install --quiet pytest pytest-xdist sentencepiece
echo "$(python --version), $("$uv" pip freeze --quiet | grep -E '^(torch|transformers)==' | paste -sd' ')"

cd "$root/tests"  # from here, `distill` is the wheel's
# The tests that lean most on the libraries. A change of rounding moves the logits of the NVFP4 case by a sixth, so it
# holds only where compressed-tensors keeps us from fusing the norms.
[[ $# -gt 0 ]] || set -- \
  test_{commands,drafters,export,graphs,loading,long,objectives,reader,recipe,resume,suites,target}.py \
  test_distributed.py::test_every_strategy_ends_at_the_weights_of_one_process \
  -k "not (launcher_runs_a_recipe or kills_in_every_stage or NVFP4-bfloat16)"
exec pytest -p no:cacheprovider -n logical --maxprocesses 4 --dist worksteal "$@"
