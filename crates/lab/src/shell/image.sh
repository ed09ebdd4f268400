#!/bin/sh
# image.sh BUSYBOX ARCHITECTURE NAME: makes a node's only image, as /run/lab/image/image.tar.
set -eu
mkdir -p /run/lab/image/root
cd /run/lab/image
mkdir root/bin root/etc root/www
mkdir -m 1777 root/tmp
cp "$1" root/bin/busybox
"$PWD/root/bin/busybox" --install root/bin
echo 'root:x:0:0:root:/:/bin/sh' >root/etc/passwd
echo hello >root/www/index.html
tar -cf layer.tar -C root .

digest=$(sha256sum layer.tar)
cat >config.json <<JSON
{"os": "linux", "architecture": "$2",
 "config": {"Cmd": ["sleep", "86400"], "Env": ["PATH=/bin"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:${digest%% *}"]}}
JSON
echo "[{\"RepoTags\": [\"$3\"], \"Config\": \"config.json\", \"Layers\": [\"layer.tar\"]}]" >manifest.json
tar -cf image.tar manifest.json config.json layer.tar
