# Sourced by the other scripts. Sets ROOT and PYTHON; `ensure_env [EXTRAS]` brings .venv up to date.
# ASCEND_LLM_PYTHON names an interpreter that already has the package, and skips the set-up.

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
PYTHON="${ASCEND_LLM_PYTHON:-$ROOT/.venv/bin/python}"
TORCH_RELEASE=2.13.0 # pairs with the simulator's torch-npu

# The version of an installed package, or nothing. Importing torch can fail on a half-configured host.
installed_version() {
  "$1" -c "import importlib.metadata as m; print(m.version('$2'))" 2>/dev/null || true
}

create_venv() {
  if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))'; then
    echo "ascend_llm needs Python 3.10 or later as python3 on PATH." >&2
    return 2
  fi
  python3 -m venv "$ROOT/.venv" || return
  if [ -n "$(installed_version python3 torch_npu)" ]; then
    # An Ascend image pairs torch, torch_npu and numpy with its CANN, so .venv sees the image's packages.
    # A .pth file, unlike --system-site-packages, also reaches them when the image uses a virtual environment.
    python3 -c 'import site
for folder in [*site.getsitepackages(), site.getusersitepackages()]:
    print(f"import site; site.addsitedir({folder!r})")' \
      >"$("$PYTHON" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/host-packages.pth"
  fi
}

install_package() {
  local extras="$1" pins=() name version
  [ -x "$ROOT/.venv/bin/pip" ] || create_venv || return
  for name in torch torch_npu numpy; do
    version="$(installed_version "$PYTHON" "$name")"
    [ -z "$version" ] || pins+=("$name==$version")
  done
  [ -n "$(installed_version "$PYTHON" torch)" ] || pins+=("torch==$TORCH_RELEASE")
  "$PYTHON" -m pip install --quiet --disable-pip-version-check --editable "$ROOT${extras:+[$extras]}" "${pins[@]}"
}

ensure_env() {
  [ -z "${ASCEND_LLM_PYTHON:-}" ] || return 0
  local extras="${1:-}" sources
  local stamp="$ROOT/.venv/installed-${extras:-base}"
  sources="$(cd "$ROOT" && { pwd; find csrc setup.py pyproject.toml -type f | LC_ALL=C sort | xargs cat; } | cksum)"
  is_current() { [ "$(cat "$stamp" 2>/dev/null)" = "$sources" ] && compgen -G "$ROOT/ascend_llm/_C.*.so" >/dev/null; }
  is_current && return 0
  mkdir -p "$ROOT/.venv"
  (
    if command -v flock >/dev/null; then flock 9; fi # two scripts may start at once
    is_current && exit 0
    echo "Setting up .venv and building the kernels; this takes a few minutes the first time." >&2
    install_package "$extras" >&2 || exit
    for other in "$ROOT"/.venv/installed-*; do # extras installed from the same sources are still there
      [ "$(cat "$other" 2>/dev/null)" = "$sources" ] || rm -f "$other"
    done
    echo "$sources" | tee "$ROOT/.venv/installed-base" >"$stamp"
  ) 9>"$ROOT/.venv/lock"
}
