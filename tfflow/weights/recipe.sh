#!/usr/bin/env bash
# Trains the pretrained weights on synthetic scenes: recipe.sh DIRECTORY [LAST_ROUND [FLAGS OF tfflow train]]
# Each round starts from the previous one, and writes DIRECTORY/roundN/{descriptors,refiner}.npz. Run it again to resume
# from the latest round in DIRECTORY; earlier rounds may be deleted. It needs 17 GB of disk space.
set -euo pipefail
output_directory=${1:?usage: recipe.sh DIRECTORY [LAST_ROUND [FLAGS]]}

# Columns: scene count, scene mode, epoch count, peak learning rate, --zoomed_pairs, --steady_starts, and the fraction of
# the round's weight update that is kept.
rounds=(
  [1]="6000 varied 12 1.3e-3 0 0 1"
  [2]="8000 varied 11 1e-3 1 0.4 1"
  [3]="6000 footage 7 4e-4 1 0.4 1"
  [4]="5000 footage 5 3.5e-4 1 0.4 0.5"
  [5]="7000 footage 6 2.5e-4 1 0.4 0.7"
)
last_round=${2:-${#rounds[@]}}

# Writes linearly interpolated weights as float16.
# Arguments: the output directory, the interpolation fraction, and the directories of the initial and the final weights.
write_interpolated_weights() {
  mkdir -p "$1.partial"
  python - "$1.partial" "${@:2}" <<'END'
import sys

import numpy as np

output_directory, fraction_text, initial_directory, final_directory = sys.argv[1:]
fraction = float(fraction_text)
for file_name in ("descriptors.npz", "refiner.npz"):
    initial_arrays = np.load(f"{initial_directory}/{file_name}")
    arrays = dict(np.load(f"{final_directory}/{file_name}"))
    for key, array in arrays.items():
        if array.dtype == np.float32:
            arrays[key] = np.float16(fraction * array + (1 - fraction) * np.float32(initial_arrays[key]))
    np.savez(f"{output_directory}/{file_name}", **arrays)
END
  mv "$1.partial" "$1"
}

completed_round=$last_round
until ((completed_round == 0)) || [ -d "$output_directory/round$completed_round" ]; do
  completed_round=$((completed_round - 1))
done

for ((round = completed_round + 1; round <= last_round; round++)); do
  read -r scene_count scene_mode epoch_count learning_rate zoomed_pair_count warm_start_fraction update_fraction \
    <<<"${rounds[round]}"
  records_directory=$output_directory/scenes$round
  work_directory=$output_directory/work$round
  init_directory=
  ((round == 1)) || init_directory=$output_directory/round$((round - 1))
  [ -f "$records_directory/manifest.json" ] ||
    tfflow convert --dataset=synthetic "--$scene_mode" --seed=$((10 + round)) --pairs="$scene_count" \
      --validation_share=0.04 --triplets_per_pair=2048 --output="$records_directory"
  tfflow train --data="$records_directory" --workdir="$work_directory" ${init_directory:+"--init=$init_directory"} \
    --stage=joint --seed=$round --epochs="$epoch_count" --steps_per_epoch=1000 --learning_rate="$learning_rate" \
    --pairs_per_step=$((2 + zoomed_pair_count)) --zoomed_pairs="$zoomed_pair_count" \
    --steady_starts="$warm_start_fraction" \
    --anchors=512 --reference_epoch=2 --validation_pairs=48 --nopanels "${@:3}"
  write_interpolated_weights "$output_directory/round$round" "$update_fraction" \
    "${init_directory:-$work_directory}" "$work_directory"
  rm -r "$records_directory"
done
