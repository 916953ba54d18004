#!/bin/bash
# Installs those of the given Debian packages that are missing. "a|b" is satisfied by either.
set -euo pipefail

if ! command -v apt-get >/dev/null; then
  echo "This system has no apt-get. Assuming that it has the equivalents of: $*"
  exit 0
fi

missing=()
for package in "$@"; do
  IFS='|' read -ra choices <<<"$package"
  states=$(dpkg-query --show --showformat='${db:Status-Status}\n' "${choices[@]}" 2>/dev/null || true)
  grep -qx installed <<<"$states" || missing+=("$package")
done
((${#missing[@]})) || exit 0

echo "Installing missing system packages with apt-get: ${missing[*]}"
as_root=(env DEBIAN_FRONTEND=noninteractive)
if ((EUID != 0)); then
  if ! command -v sudo >/dev/null; then
    echo "That needs root, and there is no sudo. Install them as root, then run make again." >&2
    exit 1
  fi
  as_root=(sudo "${as_root[@]}")
fi
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" apt-get satisfy -qq --no-install-recommends "${missing[@]}"
