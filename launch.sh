#!/usr/bin/env bash
# Makes .venv if it is missing or out of date, then runs a recipe, the tests or the static checks.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

if [[ $# -eq 0 || $1 == -h || $1 == --help ]]; then
  echo "usage: ./launch.sh RECIPE [key=value ...]   generate, train, evaluate and export, on all GPUs"
  echo "         STRATEGY=ddp|fsdp2|zero1|zero2|zero3 and PROCESSES=N choose how"
  echo "       ./launch.sh test [pytest options]    run the quick tests; -m slow runs the others, -n 0 in one process"
  echo "       ./launch.sh gpu [pytest options]     run the tests that need a GPU"
  echo "       ./launch.sh check                    run ruff, mypy and the import order"
  echo "       ./launch.sh install [EXTRA ...]      only set up .venv"
  exit $(($# == 0 ? 2 : 0))
fi

fail() { echo "Error: $1" >&2 && exit 2; }

# install EXTRA...: .venv/.installed has a line for each that is up to date. `base` is the package alone.
install() {
  local stamp extra python=${PYTHON:-python3}
  stamp="$root $(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)"
  for extra; do
    grep -qsxF -e "$stamp $extra" -e "$stamp dev" "$venv/.installed" && continue
    [[ $extra == base ]] || grep -q "^$extra = \[" "$root/pyproject.toml" || fail "There is no extra '$extra'."
    if [[ ! -x $venv/bin/pip ]]; then
      "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "draft-distill needs Python 3.11 or newer. Name one with PYTHON=/path/to/python."
      "$python" -m venv "$venv"
    fi
    local package="${root}[$extra]"
    [[ $extra == base ]] && package=$root
    echo "Installing $package into $venv" >&2
    "$venv/bin/python" -m pip install --quiet --constraint "$root/constraints.txt" --editable "$package" >&2
    { grep -sF "$stamp " "$venv/.installed" || true; echo "$stamp $extra"; } >"$venv/.installing"
    mv "$venv/.installing" "$venv/.installed"
  done
  export PATH=$venv/bin:$PATH
}

case $1 in
  install) install base "${@:2}" ;;
  test)
    install dev
    cd "$root" && exec python -m pytest -n logical --maxprocesses 4 --dist worksteal -m "not slow" "${@:2}"
    ;;
  gpu) install dev; cd "$root" && exec python -m pytest -m gpu "${@:2}" ;;
  check) install dev; cd "$root" && ruff check . && ruff format --check . && mypy && lint-imports ;;
  *)
    strategy=$(tr '[:upper:]' '[:lower:]' <<<"${STRATEGY:-ddp}")
    [[ $strategy =~ ^(ddp|fsdp2|zero[123])$ ]] || fail "STRATEGY must be ddp, fsdp2, zero1, zero2 or zero3."
    [[ ${PROCESSES:-1} =~ ^[1-9][0-9]*$ ]] || fail "PROCESSES must be a number from 1."
    install base
    needs=$(python - "$@" <<'PYTHON'
import sys
from distill.errors import DistillError
from distill.recipe import load_recipe
try:
    recipe = load_recipe(sys.argv[1], sys.argv[2:])
    import torch
    if (processes := max(1, torch.cuda.device_count())) > 1:
        from distill.planning.job import Outline
        processes = Outline.of(recipe.target).processes(processes, torch.device("cuda"))
except (DistillError, OSError) as error:
    print(f"Error: {error}", file=sys.stderr)
    sys.exit(2)
extras = {"wandb": recipe.train.wandb, "quantize": recipe.target.quantize, "lora": recipe.target.adapter}
print(processes, torch.get_num_threads(), *(extra for extra in extras if extras[extra]))
PYTHON
    )
    read -r found threads extras <<<"$needs"
    [[ $strategy == zero* ]] && extras+=" deepspeed"
    # shellcheck disable=SC2086
    install $extras
    processes=${PROCESSES:-$found}
    if [[ $processes == 1 && $strategy == ddp ]]; then
      unset MASTER_ADDR WORLD_SIZE
      strategy=single
    fi
    # Unless told, accelerate gives a process one thread. --quiet keeps its own traceback away from the run's error.
    threads=${OMP_NUM_THREADS:-$((threads > processes ? threads / processes : 1))}
    exec accelerate launch --quiet --config_file "$root/recipes/accelerate/$strategy.yaml" --num_processes "$processes" \
      --num_cpu_threads_per_process "$threads" -m distill run "$@"
    ;;
esac
