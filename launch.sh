#!/usr/bin/env bash
# Makes .venv if it is missing or out of date, then runs a recipe, the tests or the static checks.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

if [[ $# -eq 0 || $1 == -h || $1 == --help ]]; then
  echo "usage: ./launch.sh RECIPE [key=value ...]   generate, train, evaluate and export"
  echo "       ./launch.sh test [pytest options]    run the tests"
  echo "       ./launch.sh check                    run ruff, mypy and the import order"
  echo "       ./launch.sh install                  only set up .venv"
  exit $(($# == 0 ? 2 : 0))
fi

stamp="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
if [[ $(cat "$venv/.installed" 2>/dev/null) != "$stamp" ]]; then
  python=${PYTHON:-python3}
  if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "draft-distill needs Python 3.11 or newer. Name one with PYTHON=/path/to/python." >&2
    exit 2
  fi
  echo "Installing into $venv" >&2
  [[ -x $venv/bin/pip ]] || "$python" -m venv "$venv"
  "$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" --editable "${root}[dev]" >&2
  echo "$stamp" >"$venv/.installed"
fi
export PATH=$venv/bin:$PATH

case $1 in
  install) ;;
  test) cd "$root" && exec python -m pytest "${@:2}" ;;
  check) cd "$root" && ruff check . && ruff format --check . && mypy && lint-imports ;;
  *)
    # Unless told, accelerate gives the process one thread.
    threads=${OMP_NUM_THREADS:-$(python -c 'import torch; print(torch.get_num_threads())')}
    # --quiet keeps the launcher's own traceback away from an error that the run has already explained.
    exec accelerate launch --quiet --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
      --num_cpu_threads_per_process "$threads" -m distill run "$@"
    ;;
esac
