#!/usr/bin/env bash
# Unpacks MIGraphX into the given folder, with the C library that it was built for. Only Debian's unstable
# release has it. Nothing is installed on the system, and the gigabytes of ROCm that a GPU needs are left out.
set -euo pipefail

folder=$(realpath --canonicalize-missing "$1")
work=$(mktemp --directory)
trap 'rm -r "$work"' EXIT
cd "$work"
mkdir --parents "$folder" lists/partial archives/partial

own_lists=(-o Dir::State::Lists="$work/lists" -o Dir::Cache="$work" -o APT::Sandbox::User="$(id -un)")
mirror=$(apt-get "${own_lists[@]}" indextargets --no-release-info --format '$(REPO_URI)' | grep -v security | sed 1q)
echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror sid main" > sid.list
sid=("${own_lists[@]}" -o Dir::Etc::SourceList="$work/sid.list" -o Dir::Etc::SourceParts=- -o Dir::State::Status=/dev/null)
apt-get "${sid[@]}" -qq --error-on=any update

# The names of these libraries' packages have their versions in them.
libraries=$(apt-cache "${sid[@]}" depends migraphx-tools libmigraphx-c-dev |
  awk '$1 == "Depends:" && $2 ~ /^lib(migraphx|protobuf|absl|sqlite)/ {print $2}' | sort --unique)
# shellcheck disable=SC2086
apt-get "${sid[@]}" -qq download migraphx-tools libc6 libgcc-s1 libstdc++6 libsqlite3-0 zlib1g $libraries
for package in *.deb; do
  dpkg-deb --extract "$package" "$folder"
done
find "$folder" \( -name 'libmigraphx_gpu.*' -o -name 'libmigraphx_device.*' \) -delete
