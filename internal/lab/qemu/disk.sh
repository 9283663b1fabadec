# Makes the guest's disks in the current folder, from the folders in $LAYERS.
# It runs in a mount namespace of its own, and needs no loop device.
set -eu

mkdir root
mount -t overlay overlay -o "lowerdir=$LAYERS" root
mkfs.ext4 -q -d root root.img 12G

# Debian's own boot chain: shim, which Microsoft signed, then GRUB and the kernel.
mkdir -p esp/EFI/BOOT esp/EFI/debian
cp root/usr/lib/shim/shimx64.efi.signed esp/EFI/BOOT/BOOTX64.EFI
cp root/usr/lib/grub/x86_64-efi-signed/grubx64.efi.signed esp/EFI/BOOT/grubx64.efi
cp root/boot/vmlinuz-* esp/vmlinuz
cp root/boot/initrd.img-* esp/initrd.img
echo 'root=/dev/vda rw console=ttyS0 net.ifnames=0 systemd.show_status=error' >cmdline
printf 'linux /vmlinuz %s\ninitrd /initrd.img\nboot\n' "$(cat cmdline)" |
	tee esp/EFI/BOOT/grub.cfg >esp/EFI/debian/grub.cfg
mformat -C -i esp.img -T 131072 -h 64 -s 32
mcopy -s -i esp.img esp/* ::

umount root
rmdir root
