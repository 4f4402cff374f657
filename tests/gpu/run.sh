#!/usr/bin/env bash
# Runs one part of the GPU suite with the machine's own torch and no network. See docs/gpu.md.
#   tests/gpu/run.sh fetch [PYTHON_VERSION]    beforehand, with a network: download wheels into build/wheels
#   tests/gpu/run.sh tests [PYTEST_ARGUMENT...]
#   tests/gpu/run.sh jobs [PYTEST_ARGUMENT...]
#   tests/gpu/run.sh benchmark [WORKLOAD...]
#   tests/gpu/run.sh exec COMMAND...           any command, with gpumon installed
# Each part is stopped before ten minutes. Its log goes to $OUT (default build/gpu).
set -euo pipefail
cd "$(dirname "$0")/../.."
part=${1:?give a part: fetch, tests, jobs, benchmark or exec}
shift
wheels=build/wheels
packages=(click cloudpickle msgspec nvidia-ml-py orjson psutil pystack textual watchdog pytest pytest-timeout pytest-xdist)

if [[ $part == fetch ]]; then
    platforms=(--platform "manylinux_2_28_$(uname -m)" --platform "manylinux2014_$(uname -m)")
    exec python3 -m pip download -q -d $wheels --only-binary :all: --python-version "${1:-3.12}" "${platforms[@]}" "${packages[@]}"
fi

output_directory=${OUT:-build/gpu}
temporary_directory=$(mktemp -d)
trap 'rm -r "$temporary_directory"' EXIT
site=$temporary_directory/site-packages
mkdir -p "$output_directory"
python3 -m pip install -q --no-index --find-links $wheels --target "$site" "${packages[@]}"
cp -r hooks/gpumon_hooks hooks/gpumon_replay monitor/gpumon "$site"
printf '#!/bin/sh\nexec python3 -m gpumon "$@"\n' > "$site/bin/gpumon"
chmod +x "$site/bin/gpumon"
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PATH=$site/bin:$PATH PYTHONUNBUFFERED=1

# The options in pyproject.toml need a pytest plugin that is not installed here.
pytest=(python3 -m pytest -o addopts= -q --tb=short)
case $part in
tests) command=("${pytest[@]}" -n 8 tests/gpu --ignore tests/gpu/test_full_size.py "$@") ;;
jobs) command=("${pytest[@]}" -n 6 -rP tests/gpu/test_full_size.py "$@") ;;
benchmark) command=(python3 benchmarks/steps.py "${@:-gpu}" --device cuda --variants gpumon,light,isfinite --launches 1 --rounds 6) ;;
exec) command=("$@") ;;
*) echo "unknown part: $part" >&2; exit 2 ;;
esac
{
    python3 -c 'import sys, torch; print(sys.version.split()[0], torch.__version__, torch.cuda.get_device_name())'
    timeout 560 "${command[@]}"
} 2>&1 | tee "$output_directory/$part.txt"
