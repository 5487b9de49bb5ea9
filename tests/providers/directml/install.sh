#!/usr/bin/env bash
# install.sh FOLDER: makes a small Debian 13 there, in which Windows' Python and onnxruntime run under wine.
# Wine turns Direct3D 12 into Vulkan, and Mesa runs that on the CPU. Nothing is installed on the system.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
root=$(realpath --canonicalize-missing "$1")
rm -rf "$root"
source "$here/../debian.sh" trixie

apt-get "${release[@]}" -o Debug::NoLocking=1 -qq install --download-only --no-install-recommends \
  base-files bubblewrap coreutils dash mesa-vulkan-drivers wine64 xvfb > /dev/null
unpack "$root"
mkdir --parents "$root"/{host,wine}
# The package's own script gives wine a library that it needs.
dpkg-deb --info archives/libwine_*.deb postinst | bash "$here/sandbox.sh" "$root" sh -s configure

# add_python VERSION PACKAGE...: each package gets a folder of its own, since all are named onnxruntime.
add_python() {
  local python=$1 package
  shift
  CONDA_PKGS_DIRS=$work/conda micromamba create --quiet --yes --root-prefix "$work/conda" --platform win-64 \
    --prefix "$root/python$python" --channel conda-forge "python=$python"
  # pip's files, laid out for Linux. To Windows this folder's name is that of the standard library's.
  rm -rf "$root/python$python/lib"
  for package; do
    "${PYTHON:-python3}" -m pip install --quiet --disable-pip-version-check --no-deps --no-compile \
      --only-binary :all: --platform win_amd64 --python-version "$python" \
      --target "$root/python$python/${package#*==}" "$package"
  done
}
add_python 3.10 numpy==1.26.4 onnxruntime-directml=={1.14.0,1.16.0,1.18.0}
add_python 3.11 numpy==1.26.4 onnxruntime-directml==1.24.4 onnxruntime-windowsml==1.30.0.202609102321

# The server saves the registry when it ends.
bash "$here/sandbox.sh" "$root" sh -c 'wine64 wineboot --init && wineserver64 --wait'
