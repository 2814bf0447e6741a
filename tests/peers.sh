#!/usr/bin/env bash
# Installs the trainers that tests/test_peers.py compares with, outside the tree. Run it with the project's Python on PATH.
# Each gets an environment with the transformers that it asks for, and borrows the rest, torch above all, from ours.
set -euo pipefail
home=${DISTILL_PEERS:-${XDG_CACHE_HOME:-$HOME/.cache}/draft-distill/peers}
site='import sysconfig; print(sysconfig.get_path("purelib"))'

install() { # name, what to install without its dependencies (GPU kernels and engines), what to install with them
  local env=$home/$1 stamp
  stamp="$* $(python -V)"
  [[ $(cat "$env/.installed" 2>/dev/null) == "$stamp" && -x $env/bin/python ]] || python -m venv --clear --without-pip "$env"
  python -c "$site" >"$("$env/bin/python" -c "$site")/shared.pth"
  [[ -e $env/.installed ]] && return
  echo "Installing $1 into $env" >&2
  # shellcheck disable=SC2086
  "$env/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts $3
  # shellcheck disable=SC2086
  "$env/bin/python" -m pip install --quiet --no-compile --no-deps $2
  echo "$stamp" >"$env/.installed"
}

install speculators "speculators==0.9.0 hs-connectors==0.9.0" "transformers==5.19.0 aiohttp datasets loguru openai pydantic-settings"
install specforge "specforge==0.2.0" "transformers[kernels]==5.8.1"
