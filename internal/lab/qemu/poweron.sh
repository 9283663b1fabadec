# Boots the guest from the disks in $DISKS. It runs in the switch's network
# namespace, with the guest's folder as the current one.
set -eu

while read -r cgroup; do
	echo $$ >"$cgroup/cgroup.procs"
done <cgroups

if [ ! -e root.qcow2 ]; then
	mkdir tpm
	swtpm_setup --tpm2 --tpmstate tpm --pcr-banks sha1,sha256,sha384
	cp "$DISKS/esp.img" /usr/share/OVMF/OVMF_VARS_4M.ms.fd /usr/share/OVMF/OVMF_VARS_4M.fd .
	mkfifo control.in control.out
	qemu-img create -q -f qcow2 -F raw -b "$DISKS/root.img" root.qcow2
fi

set -- -machine q35,smm=on -m 1536 -nodefaults -display none \
	-global driver=cfi.pflash01,property=secure,value=on \
	-drive if=pflash,format=raw,readonly=on,file=/usr/share/OVMF/OVMF_CODE_4M.secboot.fd

# In some nested VMs /dev/kvm opens, yet the firmware dies before its first output.
if grep -qwE 'vmx|svm' /proc/cpuinfo &&
	[ -n "$(timeout 10 qemu-system-x86_64 "$@" -accel kvm -cpu host -serial stdio \
		-drive if=pflash,format=raw,snapshot=on,file=OVMF_VARS_4M.fd | head -c 1)" ]; then
	set -- "$@" -accel kvm -cpu host -smp 2
else
	# On a busy machine, one emulated CPU is faster than two.
	set -- "$@" -accel tcg -cpu qemu64 -smp 1
fi

if [ "$SECURE_BOOT" = true ]; then
	set -- "$@" -drive if=pflash,format=raw,file=OVMF_VARS_4M.ms.fd
else
	# Without Secure Boot, GRUB 2.06 gives the kernel no event log, so the firmware starts the kernel.
	set -- "$@" -drive if=pflash,format=raw,file=OVMF_VARS_4M.fd \
		-kernel "$DISKS/esp/vmlinuz" -initrd "$DISKS/esp/initrd.img" -append "$(cat "$DISKS/cmdline")"
fi

ip tuntap add "$NAME" mode tap
ip link set "$NAME" master switch up
swtpm socket --tpm2 --tpmstate "dir=$PWD/tpm" --ctrl "type=unixio,path=$PWD/tpm.sock" --terminate --daemon

exec qemu-system-x86_64 "$@" -serial stdio \
	-chardev socket,id=tpm,path=tpm.sock -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis,tpmdev=tpm \
	-drive if=none,id=root,format=qcow2,file=root.qcow2,cache=unsafe -device virtio-blk-pci,drive=root \
	-drive if=none,id=esp,format=raw,file=esp.img -device virtio-blk-pci,drive=esp,bootindex=1 \
	-netdev "tap,id=lab,ifname=$NAME,script=no,downscript=no" -device "virtio-net-pci,netdev=lab,mac=$MAC,romfile=" \
	-device virtio-rng-pci \
	-virtfs local,path=share,mount_tag=share,security_model=none \
	-device virtio-serial-pci -chardev pipe,id=control,path=control -device virtserialport,chardev=control,name=control
