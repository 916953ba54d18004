#!/bin/bash
# Runs a command as root in an emulated machine that has a Soft-RoCE device, rxe0. The guest sees
# this machine's files read-only, and has no network.
#
#   guest.sh FOLDER COMMAND...
#
# FOLDER keeps the guest's kernel, which is Debian's, between runs.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin
mkdir -p "$1"
folder=$(realpath "$1")
shift

unpack_kernel() {
  local package
  package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ { print $2 }')
  if [[ -z $package ]]; then
    echo "The guest needs Debian's package linux-image-amd64, which apt does not know." >&2
    exit 1
  fi
  rm -rf unpacked modules
  apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$package"
  dpkg --extract "$package"_*.deb unpacked
  local version
  version=$(ls unpacked/lib/modules)
  depmod --basedir unpacked "$version"
  # Numbered, so that each is loaded after those that it needs.
  mkdir modules
  modprobe --dirname unpacked --set-version "$version" --show-depends --all \
    virtio_pci 9pnet_virtio 9p crc32_generic dummy rdma_rxe rdma_ucm |
    awk '$1 == "insmod" && !seen[$2]++ { printf "%03d %s\n", NR, $2 }' |
    while read -r number module; do cp "$module" "modules/$number.ko"; done
  mv "unpacked/boot/vmlinuz-$version" vmlinuz
  rm -r unpacked "$package"_*.deb
}
[[ -f $folder/vmlinuz ]] || (cd "$folder" && unpack_kernel)

run=$(mktemp -d)
trap 'rm -r "$run"' EXIT
mkdir -p "$run"/root/{bin,host}
cp /bin/busybox "$run/root/bin"
cp -r "$folder/modules" "$run/root"

cat >"$run/root/init" <<'END'
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /modules/*; do insmod "$module"; done
mount -t 9p -o trans=virtio,version=9p2000.L,ro,cache=loose,msize=512000 host /host
mount -t proc proc /host/proc
mount -t sysfs sysfs /host/sys
mount -t devtmpfs devtmpfs /host/dev
mkdir /host/dev/shm
mount -t tmpfs tmpfs /host/dev/shm
ln -s /proc/self/fd /host/dev/fd
chroot /host /bin/bash -ec "$(cat /job)"
echo $? >/host/dev/ttyS1
poweroff -f
END
chmod +x "$run/root/init"

cat >"$run/root/job" <<END
export PATH=/usr/sbin:/usr/bin:/sbin:/bin TMPDIR=/dev/shm TERM=dumb
ulimit -l unlimited
ip link set lo up
ip link add eth0 up type dummy
ip address add 192.0.2.1/24 dev eth0
rdma link add rxe0 type rxe netdev eth0
cd ${PWD@Q}
exec ${*@Q}
END
(cd "$run/root" && find . | cpio --quiet --create --format=newc) >"$run/initrd"

timeout --foreground 1800 qemu-system-x86_64 -accel tcg -cpu max -smp 2 -m 4G -nodefaults \
  -display none -no-reboot -serial stdio -serial "file:$run/status" \
  -kernel "$folder/vmlinuz" -initrd "$run/initrd" -append "console=ttyS0 quiet panic=-1" \
  -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap </dev/null

# QEMU's own status says nothing of the command's.
status=$(tr -cd 0-9 <"$run/status")
[[ -n $status ]] || echo "The guest stopped before the command had ended." >&2
exit "${status:-1}"
