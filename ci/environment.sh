# shellcheck shell=bash
# Sourced by the launcher and the CI scripts: installs what the build needs, without root, and builds.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${LOCKSTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/lockstep}
build=${LOCKSTEP_BUILD:-$root/build/conda}

toolchain_packages=('libtorch=2.14.1=cpu_mkl*' clangxx=22 lld cmake ninja ccache
  gtest benchmark cli11 nlohmann_json zlib fmt jq)

say() { echo "lockstep: $*" >&2; }

fail() {
  echo "error: $*" >&2
  exit 2
}

conda_client() {
  local client
  for client in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
    command -v "$client" && return
  done
  return 1
}

# conda_prefix NAME PACKAGE... prints the folder that holds these packages, and installs them the first time.
conda_prefix() (
  local prefix client
  prefix=$cache/$1-$(echo "${*:2}" | cksum | cut -d' ' -f1)
  if [[ ! -e $prefix/.complete ]]; then
    client=$(conda_client) || fail "no conda client; install micromamba, mamba or conda, or see docs/building.md"
    mkdir -p "$cache" || fail "cannot write to $cache; set LOCKSTEP_CACHE to another folder"
    exec 9>"$prefix.lock"
    flock 9
    if [[ ! -e $prefix/.complete ]]; then
      say "installing the $1 from conda-forge into $prefix"
      rm -rf "$prefix"
      "$client" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "${@:2}" >&2 ||
        fail "could not install the $1"
      touch "$prefix/.complete"
    fi
  fi
  echo "$prefix"
)

# Puts the tools on PATH, and says in `configure` how to use them.
set_up() {
  toolchain=$(conda_prefix toolchain "${toolchain_packages[@]}") || exit 2
  export PATH=$toolchain/bin:$PATH
  export CCACHE_DIR=$cache/ccache CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
  configure=(-DCMAKE_PREFIX_PATH="$toolchain" -DCMAKE_CXX_COMPILER="$toolchain/bin/clang++"
    -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_LINKER_TYPE=LLD
    "-DCMAKE_CXX_FLAGS=-Xclang -fno-pch-timestamp" "-DCMAKE_CXX_FLAGS_RELEASE=-O2 -DNDEBUG")
}

# build_target TARGET brings it up to date, and is silent if it was.
build_target() (
  mkdir -p "$build" || fail "cannot write to $build; set LOCKSTEP_BUILD to another folder"
  exec 9>"$build/.lock" >&2
  flock 9
  local log=$build/build.log wanted="$root ${configure[*]}"
  if [[ $(cat "$build/.configured" 2>/dev/null) != "$wanted" ]]; then
    say "building in $build; the first time takes a few minutes"
    cmake --fresh -S "$root" -B "$build" -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON "${configure[@]}" >"$log" 2>&1 ||
      { cat "$log" && fail "could not configure the build"; }
    echo "$wanted" >"$build/.configured"
  fi
  set -o pipefail
  cmake --build "$build" --target "$1" --parallel "$(nproc)" 2>&1 | tee "$log" | show_progress ||
    { grep -v '^\[' "$log"; fail "the build failed"; }
)

show_progress() {
  local line
  while read -r line; do
    if [[ -t 1 && $line == \[*\]\ [BL]* ]]; then printf '\r\033[Klockstep: building %s' "${line%% *}"; fi
  done
  if [[ -t 1 ]]; then printf '\r\033[K'; fi
}
