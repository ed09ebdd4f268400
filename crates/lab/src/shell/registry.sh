#!/bin/sh
# registry.sh ADDRESS: serves what image.sh made as busybox:1, from static files.
set -eu
cd /run/lab/image
mkdir -p v2/busybox/blobs v2/busybox/manifests/1

# blob FILE TYPE: adds the file, and prints its descriptor.
blob() {
  digest=sha256:$(sha256sum "$1" | cut -d' ' -f1)
  ln "$1" "v2/busybox/blobs/$digest"
  echo "{\"mediaType\": \"application/vnd.oci.image.$2\", \"digest\": \"$digest\", \"size\": $(wc -c <"$1")}"
}

# httpd takes a file's type from its suffix, so the manifest is the index of a folder.
type=application/vnd.oci.image.manifest.v1+json
printf 'I:index.json\n.json:%s\n' "$type" >httpd.conf
echo '{}' >v2/index.json
cat >v2/busybox/manifests/1/index.json <<JSON
{"schemaVersion": 2, "mediaType": "$type",
 "config": $(blob config.json config.v1+json), "layers": [$(blob layer.tar layer.v1.tar)]}
JSON
exec busybox httpd -f -p "$1" -c "$PWD/httpd.conf"
