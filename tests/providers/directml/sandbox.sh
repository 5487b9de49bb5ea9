#!/usr/bin/env bash
# sandbox.sh FOLDER COMMAND...: runs it in what install.sh made, with no network and this machine's files,
# read-only, under /host. All that it starts ends with it.
set -euo pipefail

root=$1
shift
libraries=$root/usr/lib/x86_64-linux-gnu
# Wine finds Vulkan and the list of adapters through an X server.
with_display='Xvfb :0 -noreset 2> /dev/null & until [ -e /tmp/.X11-unix/X0 ]; do sleep 0.05; done; "$@"'

exec "$libraries/ld-linux-x86-64.so.2" --library-path "$libraries" "$root/usr/bin/bwrap" \
  --unshare-pid --unshare-net --die-with-parent --bind "$root" / --ro-bind / /host --ro-bind /sys /sys \
  --dev /dev --proc /proc --tmpfs /tmp --dir /tmp/.X11-unix --chdir /tmp --clearenv \
  --setenv PATH /usr/bin:/usr/lib/wine --setenv HOME /wine --setenv LANG C.UTF-8 \
  --setenv DISPLAY :0 --setenv XDG_RUNTIME_DIR /tmp \
  --setenv WINEDEBUG -all --setenv VKD3D_DEBUG none --setenv WINE_D3D_CONFIG renderer=vulkan \
  --setenv WINEDLLOVERRIDES 'mscoree,mshtml,winedbg.exe=' --setenv ORT_DISABLE_TELEMETRY 1 \
  --setenv VK_DRIVER_FILES /usr/share/vulkan/icd.d/lvp_icd.json \
  sh -c "$with_display" sh "$@"
