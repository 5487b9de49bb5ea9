#!/usr/bin/env bash
# Unpacks MIGraphX into the given folder, with the C library that it was built for. Only Debian's unstable
# release has it. Nothing is installed on the system, and the gigabytes of ROCm that a GPU needs are left out.
set -euo pipefail

folder=$(realpath --canonicalize-missing "$1")
source "$(dirname "$0")/../debian.sh" sid

# The names of these libraries' packages have their versions in them.
libraries=$(apt-cache "${release[@]}" depends migraphx-tools libmigraphx-c-dev |
  awk '$1 == "Depends:" && $2 ~ /^lib(migraphx|protobuf|absl|sqlite)/ {print $2}' | sort --unique)
# shellcheck disable=SC2086
apt-get "${release[@]}" -qq download migraphx-tools libc6 libgcc-s1 libstdc++6 libsqlite3-0 zlib1g $libraries
unpack "$folder"
find "$folder" \( -name 'libmigraphx_gpu.*' -o -name 'libmigraphx_device.*' \) -delete
