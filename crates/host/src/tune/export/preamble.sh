# put VALUE FILE...
put() {
  value=$1
  shift
  for file; do echo "$value" >"$file"; done
}

# irqs QUEUE: its IRQs, among those of the device.
irqs() {
  for vector in "$net"/device/msi_irqs/* "$net"/device/../msi_irqs/*; do
    awk -v irq="${vector##*/}:" -v name="(put[.]|[RrTt][Xx]-|_comp|_q|$nic-)$1(@.*)?\$" \
      '$1 == irq && $NF ~ name && $NF !~ /fdir/ { print $1 + 0 }' /proc/interrupts
  done
}

# aim QUEUE CPUS: CPUS is a list, or "hint" for the driver's.
aim() {
  found=$(irqs "$1")
  [ -n "$found" ] || { echo "queue $1 of $nic has no IRQ that this script knows" >&2; exit 1; }
  for irq in $found; do
    if [ "$2" = hint ]; then cat "/proc/irq/$irq/affinity_hint" >"/proc/irq/$irq/smp_affinity"; else put "$2" "/proc/irq/$irq/smp_affinity_list"; fi
  done
}

has_carrier() { grep -qs 1 "$net/carrier"; }

# tool ARGUMENT...: ethtool. It waits for a link that it has reset, whose return would overwrite pause settings.
tool() {
  if has_carrier; then left=$relink_seconds; else left=0; fi
  # Some versions exit with 80 when there is nothing to change.
  ethtool "$@" || [ $? = 80 ] || return
  while [ "$left" -gt 0 ] && ! has_carrier; do
    sleep 1
    left=$((left - 1))
  done
}
