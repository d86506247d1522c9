#!/bin/bash
# revert.sh BINARIES: a virtual machine goes on twice from one snapshot, writes the same data, and repeats no ciphertext.
#
# QEMU takes no snapshot of a guest that shares the host's files, so this one has all that it needs in its initramfs.
set -Eeuo pipefail
kernel=$("$(dirname "$0")/../../scripts/guest" --print-kernel)
sectors=64

mkdir -p root/{bin,dev,proc,sys,run}
cp /bin/{busybox,nbdcopy,split} root/bin
strip -o root/bin/hazelctl "$1/hazelctl"
ldd root/bin/{hazelctl,nbdcopy,split} | grep -o '/lib[^ ]*' | sort -u | xargs cp --parents --target-directory root
cat >root/init <<END
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev; mount -t tmpfs run /run
ip link set lo up
cd /run
XDG_STATE_HOME=/run/state hazelctl up hazel --size 1M --nbd unix:/run/nbd >out &
until grep -qs ^ready out; do kill -0 \$! || poweroff -nf; sleep 0.2; done
yes | head -c $((sectors * 4096)) >data
put() { nbdcopy --flush data 'nbd+unix:///?socket=/run/nbd'; }
blocks() { rm -rf blocks; mkdir blocks; split -a 4 -b 4096 hazel/disk.img blocks/; md5sum blocks/*; }
# Metadata is left out, since a checkpoint may write the same in both runs. It has a magic, or many zeroes.
is_ciphertext() { ! grep -q Hazel "\$1" && [ "\$(tr -d '\\000' <"\$1" | wc -c)" -gt 4036 ]; }
put && blocks | cut -c-32 | sort -u >before && echo waiting || poweroff -nf
read -r _
put && blocks | grep -vFf before | while read -r sum file; do is_ciphertext "\$file" && echo "block \$sum"; done | sort -u
poweroff -nf
END
chmod +x root/init
(cd root && find . | cpio -o -H newc --quiet) >initrd

# boot NAME [OPTION...]: each run gets a new generation ID.
boot() {
  mkfifo "$1".in "$1"-monitor.in
  touch "$1".out "$1"-monitor.out
  setpriv --pdeathsig TERM timeout 900 qemu-system-x86_64 -M q35 -accel tcg -cpu max,la57=off -m 512M -nodefaults -display none \
    -no-reboot -kernel "$kernel" -initrd initrd -append 'console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests' \
    -device vmgenid,guid=auto -serial "pipe:$1" -monitor "pipe:$1-monitor" "${@:2}" &
  guest=$!
}
# await FILE PATTERN
await() { until grep -qs "$2" "$1"; do kill -0 $guest; sleep 0.2; done; }
finish() {
  until grep -qs 'VM status: running' "$1"-monitor.out; do kill -0 $guest; echo 'info status' >"$1"-monitor.in; sleep 0.1; done
  echo >"$1".in
  wait $guest
  grep ^block "$1".out >"$1".blocks
  (($(wc -l <"$1".blocks) >= sectors))
}
trap 'tail -n 20 ./*.out' ERR

boot first
await first.out ^waiting
printf '%s\n' 'migrate "exec:cat >snapshot"' 'info migrate' cont >first-monitor.in
await first-monitor.out 'status: completed'
finish first

boot again -incoming 'exec:cat snapshot'
finish again

repeated=$(comm -12 first.blocks again.blocks | wc -l)
echo "$repeated block(s) were written twice"
((repeated == 0))
grep -q 'dropped its leases' again.out
echo "[${SECONDS}s] passed"
