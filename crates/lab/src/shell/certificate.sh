#!/bin/sh
# certificate.sh CA-FOLDER FOLDER SUBJECT EXTENSIONS DATES...: makes FOLDER, with a key and its certificate.
# Only `openssl ca` takes dates in the past in every version.
set -eu
ca=$1 subject=$3 extensions=$4
mkdir "$2"
cd "$2"
shift 4
touch issued
cat >ca.cnf <<CNF
[ca]
default_ca = lab
[lab]
database = issued
serial = serial
new_certs_dir = .
default_md = sha256
policy = anything
x509_extensions = leaf
[anything]
commonName = supplied
organizationName = optional
[leaf]
basicConstraints = critical, CA:FALSE
keyUsage = critical, digitalSignature
$extensions
CNF
openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj "$subject" -keyout tls.key -out request
openssl ca -batch -notext -rand_serial -config ca.cnf -cert "$ca/ca.crt" -keyfile "$ca/ca.key" \
  -in request -out tls.crt "$@"
