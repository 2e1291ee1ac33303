#!/bin/bash
# rootfs.sh DIR: builds the test machine from Debian's packages, as DIR/{root.img,vmlinuz,initrd.img}. Needs root.
# It holds nothing of cleat's: the test brings programs and settings on a second disk, so this image is built once.
set -euo pipefail
dir=$1
made=$dir/made-$(cksum <"$0" | cut -d' ' -f1)
[[ ! -e $made ]] || exit 0
rm -f "$dir"/made-*

tools=(qemu-system-x86 mmdebstrap e2fsprogs debian-archive-keyring)
if ! dpkg -s "${tools[@]}" &>/dev/null; then
  echo "installing ${tools[*]}"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qqy --no-install-recommends "${tools[@]}" >/dev/null
fi

echo "building a Debian root file system in $dir"
packages=systemd-sysv,dbus,udev,kmod,linux-image-cloud-amd64,initramfs-tools,zstd
packages+=,runc,containernetworking-plugins,iptables,iproute2,busybox-static,procps,python3,openssl,curl
packages+=,nfs-kernel-server,open-iscsi,tgt,multipath-tools,e2fsprogs,apparmor,crun,runsc
root=$dir/root
mkdir -p "$dir"
rm -rf --one-file-system "$root"
# mmdebstrap mounts /proc, /sys and /dev in the new root; in a namespace of its own none can be left behind.
unshare --mount --pid --fork --mount-proc mmdebstrap --quiet --variant=essential --architectures=amd64 --include="$packages" bookworm "$root"

cp -L "$root/vmlinuz" "$root/initrd.img" "$dir"
echo vm >"$root/etc/hostname"
echo '127.0.0.1 localhost vm' >"$root/etc/hosts"
echo '/dev/vdb /payload ext4 ro 0 0' >"$root/etc/fstab"
mkdir -p "$root/payload"

# QEMU's user network always has these addresses. The shell on port 2323 is how the test acts on the machine.
cat >"$root/etc/systemd/system/uplink.service" <<'UNIT'
[Unit]
Before=network.target
After=sys-subsystem-net-devices-eth0.device
Wants=network.target sys-subsystem-net-devices-eth0.device
[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=sh -ec 'ip address add 10.0.2.15/24 dev eth0; ip link set eth0 up; ip route add default via 10.0.2.2'
[Install]
WantedBy=multi-user.target
UNIT
cat >"$root/etc/systemd/system/shell.socket" <<'UNIT'
[Socket]
ListenStream=2323
Accept=yes
[Install]
WantedBy=sockets.target
UNIT
cat >"$root/etc/systemd/system/shell@.service" <<'UNIT'
[Unit]
CollectMode=inactive-or-failed
[Service]
ExecStart=-/bin/bash
StandardInput=socket
UNIT
chroot "$root" systemctl --quiet enable uplink.service shell.socket
# The tests that need these start them.
chroot "$root" systemctl --quiet disable nfs-server.service nfs-client.target nfs-blkmap.service rpcbind.service \
  open-iscsi.service iscsid.service tgt.service multipathd.service multipathd.socket apparmor.service
chroot "$root" systemctl --quiet mask apt-daily.timer apt-daily-upgrade.timer e2scrub_all.timer e2scrub_reap.service fstrim.timer

mkfs.ext4 -q -d "$root" "$dir/root.img.new" 6G
mv "$dir/root.img.new" "$dir/root.img"
rm -rf --one-file-system "$root"
touch "$made"
