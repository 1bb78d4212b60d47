# shellcheck shell=bash
# Sourced by the launcher and the CI scripts: installs what the build needs, without root, and builds.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${LOCKSTEP_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/lockstep}

conda_tools=(lld cmake ninja ccache gtest gmock benchmark cli11 nlohmann_json zlib libarchive howardhinnant_date libmatio fmt jq)
conda_cpu=(clangxx=22 "${conda_tools[@]}")
conda_cuda=(cuda-nvcc cuda-nvrtc-dev cuda-nvtx-dev cuda-libraries-dev nccl gxx_linux-64=14 "${conda_tools[@]}")
# The newest release from each source. LOCKSTEP_TORCH takes any other, later ones too.
cpu_version=2.14.1
cuda_version=2.10.0
pypi_version=2.16.0

# The cases of the three failures that lockstep was written for.
# shellcheck disable=SC2034 # for the scripts that source this
founding_cases=(ensemble/vmap {vgg16,vgg16-bn,resnet50,flow}/data-parallel)

say() { echo "lockstep: $*" >&2; }

fail() {
  echo "error: $*" >&2
  exit 2
}

# todays ITEM... prints every seventh item, from the day of the week in LOCKSTEP_DAY (0 to 6) on; without that, all. Of
# fewer than seven, each day gets one.
todays() {
  local items=("$@") step=1 place=0
  if [[ -n ${LOCKSTEP_DAY:-} ]]; then step=7 place=$((LOCKSTEP_DAY % $#)); fi
  for (( ; place < $#; place += step)); do echo "${items[place]}"; done
}

conda_client() {
  local client
  for client in micromamba mamba conda "${MAMBA_EXE:-}" "${CONDA_EXE:-}"; do
    command -v "$client" && return
  done
  return 1
}

# installed NAME INSTALLER PACKAGE... prints the folder that holds these packages. The first time, it fills the folder
# through `INSTALLER FOLDER PACKAGE...`. With `optional` set, the caller has another source, and a failure is no error.
installed() (
  local prefix
  prefix=$cache/$1-$(echo "${*:3}" | cksum | cut -d' ' -f1)
  if [[ ! -e $prefix/.complete ]]; then
    mkdir -p "$cache" || fail "cannot write to $cache; set LOCKSTEP_CACHE to another folder"
    exec 9>"$prefix.lock"
    flock 9
    if [[ ! -e $prefix/.complete ]]; then
      say "installing the $1 into $prefix"
      rm -rf "$prefix"
      if ! "$2" "$prefix" "${@:3}" >&2; then
        [[ -n ${optional:-} ]] || fail "could not install the $1"
        exit 2
      fi
      touch "$prefix/.complete"
    fi
  fi
  echo "$prefix"
)

from_conda() {
  local client
  client=$(conda_client) || fail "no conda client; install micromamba, mamba or conda"
  "$client" create --yes --quiet --prefix "$1" --override-channels --channel conda-forge "${@:2}"
}

# from_conda_with_cuda FOLDER LIBTORCH MAJOR PACKAGE... takes the build of that LibTorch for the newest CUDA up to that
# major release, and the nvcc of the same CUDA.
from_conda_with_cuda() {
  local cuda
  cuda=$("$(conda_client)" search --json --override-channels --channel conda-forge "libtorch=$2=cuda*_mkl*" |
    sed -nE 's/.*"build": *"cuda([0-9]+)([0-9])_mkl.*/\1.\2/p' | awk -F. -v most="$3" '$1 <= most' | sort -V | tail -n 1)
  [[ -n $cuda ]] || { say "conda-forge has no LibTorch $2 for CUDA $3 or older" && return 1; }
  CONDA_OVERRIDE_CUDA=$cuda from_conda "$1" "libtorch=$2=cuda${cuda/./}_mkl*" "cuda-version=$cuda" "${@:4}"
}

from_pypi() { python3 -m venv "$1" && "$1/bin/pip" install --quiet --no-cache-dir --no-compile "${@:2}"; }

from_debian() { "$root/ci/pack" "$1"; }

has_gpu() { nvidia-smi -L 2>/dev/null | grep -q '^GPU'; }

# Prints the newest major release of CUDA that the driver and the GPUs support. A driver runs native code from any minor
# release of that.
newest_cuda() {
  local version=${CONDA_OVERRIDE_CUDA:-$(nvidia-smi | sed -nE 's/.*CUDA [A-Z ]*Version: *([0-9.]+).*/\1/p')} oldest_gpu
  [[ $version =~ ^[0-9]+ ]] || fail "nvidia-smi names no version of CUDA; set CONDA_OVERRIDE_CUDA to the driver's"
  oldest_gpu=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | tr -dc '0-9\n' | sort -n | head -n 1)
  echo $((${oldest_gpu:-75} < 75 && ${version%%.*} > 12 ? 12 : ${version%%.*})) # CUDA 13 needs Turing or later
}

# libtorch_of PLACE prints the LibTorch of a LibTorch folder, a Python environment or a Python interpreter.
libtorch_of() {
  local python=$1
  if [[ -e $1/lib/libtorch_cpu.so ]]; then
    readlink -f "$1"
    return
  fi
  [[ -d $1 ]] && python=$1/bin/python
  "$python" -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])' 2>/dev/null
}

is_version() {
  [[ $1 =~ ^([0-9]+)\.([0-9]+)(\.[0-9]+)?$ ]] || return 1
  ((10#${BASH_REMATCH[1]} * 1000 + 10#${BASH_REMATCH[2]} >= 2008)) || fail "PyTorch $1 is too old; use 2.8 or later"
}

# use_conda [VERSION] fails if conda-forge has no such LibTorch.
use_conda() {
  if has_gpu; then
    local cuda
    cuda=$(newest_cuda) || exit 2
    toolchain=$(installed cuda-toolchain from_conda_with_cuda "${1:-$cuda_version}" "$cuda" "${conda_cuda[@]}") || return
    flavour=conda-cuda$cuda-${1:-$cuda_version}
    local compiler=$toolchain/bin/x86_64-conda-linux-gnu-g++ toolkit=$toolchain/targets/x86_64-linux
    configure=(-DLOCKSTEP_CUDA=ON -DCMAKE_CXX_COMPILER="$compiler" -DCMAKE_CUDA_HOST_COMPILER="$compiler"
      -DCMAKE_CUDA_COMPILER="$toolchain/bin/nvcc" -DCUDA_TOOLKIT_ROOT_DIR="$toolkit")
  else
    toolchain=$(installed toolchain from_conda "libtorch=${1:-$cpu_version}=cpu_mkl*" "${conda_cpu[@]}") || return
    flavour=conda-${1:-$cpu_version}
    configure=(-DCMAKE_CXX_COMPILER="$toolchain/bin/clang++" -DCMAKE_CXX_COMPILER_LAUNCHER=ccache
      -DCMAKE_LINKER_TYPE=LLD "-DCMAKE_CXX_FLAGS=-Xclang -fno-pch-timestamp")
  fi
  configure+=(-DCMAKE_PREFIX_PATH="$toolchain")
  export PATH=$toolchain/bin:$PATH
  export CCACHE_DIR=$cache/ccache CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime
}

# use_libtorch FOLDER builds with the system's compiler. The other libraries are packed ones, or else the system's.
use_libtorch() {
  local libraries=$root/.packed tools
  command -v "${CXX:-c++}" >/dev/null || fail "no C++ compiler; install g++ 12 or later, or a conda client"
  if ! command -v cmake >/dev/null || ! command -v ninja >/dev/null; then
    tools=$(installed build-tools from_pypi cmake ninja) || exit 2
    export PATH=$PATH:$tools/bin
  fi
  if [[ ! -d $libraries ]] && command -v apt-get >/dev/null; then
    libraries=$(installed libraries from_debian "$(cksum <"$root/ci/pack")") || exit 2
  fi
  flavour=libtorch-$(echo "$1" | cksum | cut -d' ' -f1)
  configure=(-DCMAKE_PREFIX_PATH="$1;$libraries/usr" -DLOCKSTEP_CUDA="${LOCKSTEP_CUDA:-AUTO}")
}

# The folder of a Python environment with PyPI's torch, and with what else the recorder needs.
wheel_of() { installed wheel from_pypi "torch==$1" safetensors numpy; }

use_wheel() {
  local wheel
  wheel=$(wheel_of "$1") || exit 2
  use_libtorch "$(libtorch_of "$wheel")"
}

# Decides on a LibTorch, in the order that docs/building.md gives. Sets `build`, and in `configure` CMake's arguments.
set_up() {
  local libtorch wanted=${LOCKSTEP_TORCH:-}
  # The libraries of a conda environment need conda's compiler, so the same package is installed beside that.
  for libtorch in "$wanted"/conda-meta/libtorch-[0-9]*.json; do
    if [[ -e $libtorch && ${libtorch##*/} =~ libtorch-([0-9.]+)- ]]; then wanted=${BASH_REMATCH[1]}; fi
  done
  if is_version "$wanted"; then
    { conda_client >/dev/null && optional=yes use_conda "$wanted"; } ||
      { say "taking $wanted from PyPI, for want of a conda package" && use_wheel "$wanted"; }
  elif [[ -n $wanted ]]; then
    libtorch=$(libtorch_of "$wanted") || fail "$wanted is no version, no LibTorch folder, and no Python that has torch"
    use_libtorch "$libtorch"
  elif conda_client >/dev/null; then
    use_conda || exit 2
  elif libtorch=$(libtorch_of python3); then
    use_libtorch "$libtorch"
  else
    use_wheel "$pypi_version"
  fi
  configure+=("-DCMAKE_CXX_FLAGS_RELEASE=${LOCKSTEP_OPTIMIZE:--O2} -DNDEBUG")
  build=${LOCKSTEP_BUILD:-$root/build/$flavour}
}

# The folder of the Python environment in which the recorder is tested. conda-forge's torchvision decides its version.
test_python() {
  if conda_client >/dev/null; then
    installed python from_conda 'pytorch=2.13.0=cpu_mkl*' torchvision transformers accelerate timm safetensors pytest
  else
    installed python from_pypi "torch==$pypi_version" torchvision transformers accelerate timm safetensors pytest
  fi
}

# Prints the prefix of a Python with the libraries that the nightly tests train with. PyTorch Geometric needs
# torch.jit.script, which the newest torch lacks.
libraries_python() {
  installed training-libraries from_pypi "torch==$cpu_version" transformers accelerate datasets trl lightning diffusers \
    stable-baselines3 torch-geometric sentence-transformers deepspeed torchao liger-kernel safetensors pytest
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
