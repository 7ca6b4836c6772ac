#!/usr/bin/env bash
# Installs tfflow into .venv if needed, and then:
# ./run.sh              runs the whole pipeline on synthetic scenes
# ./run.sh test         runs the linters, the type checker and the tests
# ./run.sh COMMAND ...  runs `tfflow COMMAND ...`
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv

if ! cmp -s "$root/setup.cfg" "$venv/installed.cfg"; then
  echo "Installing into $venv" >&2
  python=python$(<"$root/.python-version")
  [ -x "$venv/bin/$python" ] || "${PYTHON:-$python}" -m venv --clear "$venv"
  "$venv/bin/python" -m pip install --quiet --no-compile --editable "${root}[dev]" >&2
  # pip would byte-compile every package on one core. These two account for most imported modules.
  "$venv/bin/python" -W ignore -m compileall -qq -j 0 "$venv"/lib/*/site-packages/{tensorflow,keras} || true
  cp "$root/setup.cfg" "$venv/installed.cfg"
fi
export PATH=$venv/bin:$PATH

run_tfflow() {
  printf '\n$ tfflow %s\n' "$*"
  tfflow "$@"
}

run_demo() {
  cd "$root"
  mkdir -p runs
  local directory
  directory=$(mktemp -d runs/demo-XXXX)
  run_tfflow convert --dataset=synthetic --pairs=200 --output="$directory/records"
  run_tfflow inspect "$directory/records" --output="$directory/triplets.png"
  run_tfflow train --data="$directory/records" --workdir="$directory/model" \
    --epochs=8 --steps_per_epoch=75 --reference_epoch=2
  run_tfflow flow examples/first.jpg examples/second.jpg --model="$directory/model" \
    --output="$directory/flow.flo" --picture="$directory/flow.png"
  run_tfflow evaluate --dataset=synthetic --pairs=20 --model="$directory/model" \
    --json="$directory/scores.json" --report="$directory/report.html"
  cat <<END

The outputs are in $root/$directory:
  records/, triplets.png     synthetic scenes as TFRecords, and a visualization of their triplets
  model/                     briefly trained descriptors; view the logs with: .venv/bin/tensorboard --logdir=$directory/model
  flow.flo, flow.png         their flow on the pair in examples/
  scores.json, report.html   their metrics on held-out scenes
Without --model, tfflow uses the pretrained weights, which are trained for much longer.
END
}

case ${1-} in
  "") run_demo ;;
  test)
    cd "$root"
    unset PYTHONDONTWRITEBYTECODE  # Otherwise each process that a test starts compiles its imports again.
    ruff check .
    ruff format --check .
    lint-imports --no-cache --no-logo
    mypy &
    pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder "${@:2}"
    wait $!
    ;;
  *) exec tfflow "$@" ;;
esac
