#!/bin/bash
# Unpacks another architecture's Debian packages, and all that they need, into a folder.
#
#   make_sysroot.sh FOLDER ARCHITECTURE PACKAGE...
set -euo pipefail
source "$(dirname "$0")/private_apt.sh"
mkdir -p "$1"
folder=$(realpath "$1")
foreign=(-o APT::Architecture="$2" -o APT::Architectures="$2")
shift 2

private_apt "${foreign[@]}" update
private_apt "${foreign[@]}" install --download-only --no-install-recommends "$@"
for package in "$apt_state"/archives/*.deb; do dpkg --extract "$package" "$folder"; done

# An absolute link would lead out to this system's files.
find "$folder" -type l -lname '/*' | while read -r link; do
  ln --symbolic --force --no-dereference --relative "$folder$(readlink "$link")" "$link"
done
