# Boots one host. It runs in new mount and network namespaces, so that all it
# mounts, and the host's end of the cable, vanish with the host's processes.
set -eu

while read -r cgroup; do
	echo $$ >"$cgroup/cgroup.procs"
done <cgroups

ip link set lo up
ip link add eth0 address "$MAC" type veth peer name "$NAME" netns "$SWITCH"
nsenter --net="$SWITCH" ip link set "$NAME" master switch up
ip address add "$ADDRESS" dev eth0
ip link set eth0 up
ip route add default via "$GATEWAY"
echo 1 >/proc/sys/net/ipv4/ip_forward

mount -t overlay overlay -o "lowerdir=$(cat layers),upperdir=disk,workdir=work" root
# systemd-nspawn keeps locks and folders under /run.
mount -t tmpfs tmpfs /run

# kubeadm's preflight reads the kernel's configuration.
if [ -f "/boot/config-$(uname -r)" ]; then
	set -- "--bind-ro=/boot/config-$(uname -r)"
fi
if [ -d volume ]; then
	set -- "$@" "--bind=$PWD/volume:/var/lib/spirelet"
fi

SYSTEMD_SECCOMP=0 exec systemd-nspawn --boot --directory=root --machine="$NAME" \
	--register=no --keep-unit --console=pipe --link-journal=no --resolv-conf=off --timezone=off \
	--network-namespace-path=/proc/self/ns/net --capability=all --bind-ro=/dev/kmsg \
	--bind-ro="$PWD/machine:/mnt/machine" "$@"
