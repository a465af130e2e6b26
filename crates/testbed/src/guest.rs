//! A QEMU guest under software emulation, for what must not be done to this machine: IRQs, RSS,
//! NUMA, host-wide settings. It shows correctness, never speed. QEMU runs in a namespace of its
//! own, with only tap devices.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};

use tempfile::TempDir;

use crate::{Finished, Host, PATIENCE, Process, require, skip};

/// The guest's virtio NIC `eth0` and its e1000e `eth1`. The other end of each ends in `.1`.
pub const VIRTIO_IP: &str = "198.18.2.2";
pub const E1000E_IP: &str = "198.18.3.2";
/// In a guest that has one, the igb `eth1` takes the place of the e1000e.
pub const IGB_IP: &str = E1000E_IP;

/// The guest's first process. It reads commands from the second serial port, one a line, in
/// hexadecimal and followed by the number of digits. It answers each with a line that has the exit
/// status and the lengths of stdout and stderr, followed by the bytes of both.
const INIT: &str = r#"#!/bin/busybox sh
/bin/busybox --install -s /bin
export PATH=/opt:/bin
mount -t proc proc /proc; mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev; mount -t cgroup2 cgroup /sys/fs/cgroup
mkdir -p /tmp /run /var/run /etc /lib/modules; mv /modules "/lib/modules/$(uname -r)"; depmod
for module in crc32c_generic virtio_pci virtio_net e1000e igb; do modprobe $module; done
ip link set lo up
for number in 0 1; do
  ip address add 198.18.$((number + 2)).2/24 dev eth$number; ip link set eth$number up
done
# The kernel may take a second to note that a link has its carrier.
while grep -q down /sys/class/net/eth0/operstate; do sleep 0.1; done
exec </dev/ttyS1 >/dev/ttyS1
stty raw -echo
echo ready
while read -r digits length; do
  if [ "${#digits}" != "$length" ]; then echo damaged; continue; fi
  rm -f /run/out /run/err
  echo "$digits" | xxd -r -p >/run/command
  sh /run/command </dev/null >/run/out 2>/run/err
  status=$?
  cp /run/out /run/out.copy; cp /run/err /run/err.copy
  echo $status $(wc -c </run/out.copy) $(wc -c </run/err.copy)
  cat /run/out.copy /run/err.copy
done
"#;

pub struct Guest {
    /// The namespace at the other end of its NICs.
    pub outside: Host,
    qemu: Child,
    serial: BufReader<UnixStream>,
    folder: TempDir,
}

fn must(line: &str) -> String {
    Process::spawn(line).finish().expect_status(0).stdout
}

/// A path among what scripts/fetch-guest unpacks.
fn fetched(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../../target/guest")
        .join(name)
}

fn copy_into(root: &Path, from: &Path, to: &str) {
    let to = root.join(to.trim_start_matches('/'));
    fs::create_dir_all(to.parent().unwrap()).unwrap();
    fs::copy(from, to).unwrap_or_else(|error| panic!("cannot copy {from:?}: {error}"));
}

fn find_program(name: &str) -> PathBuf {
    let path = must(&format!("sh -c 'command -v {name}'"));
    PathBuf::from(path.trim())
}

fn build_initramfs(folder: &Path, kernel: &Path, programs: &[&str]) {
    let root = folder.join("root");
    for name in ["proc", "sys", "dev"] {
        fs::create_dir_all(root.join(name)).unwrap();
    }
    copy_into(&root, &find_program("busybox"), "bin/busybox");
    for program in programs {
        let program = find_program(program);
        // Busybox's shell prefers its own applets, whatever the PATH says, so `ip` has to be called
        // as /opt/ip.
        let name = program.file_name().unwrap().display();
        copy_into(&root, &program, &format!("opt/{name}"));
        let ldd = must(&format!("ldd {}", program.display()));
        for library in ldd.split_whitespace().filter(|word| word.starts_with('/')) {
            copy_into(&root, Path::new(library), library);
        }
    }
    fs::write(root.join("init"), INIT).unwrap();
    must(&format!(
        "sh -ec 'cd {}; chmod +x init; strip opt/*; cp -r {}/modules .; \
         find . | cpio --quiet -o -H newc >../initramfs'",
        root.display(),
        kernel.display()
    ));
}

/// QEMU's command for a machine with two NUMA nodes, and the virtio NIC on the second.
fn qemu_command(cpus: usize, second_nic: &str) -> String {
    // Debian 12's own QEMU has no igb.
    let qemu = match second_nic {
        "igb" => format!(
            "env QEMU_MODULE_DIR={0}/lib/x86_64-linux-gnu/qemu {0}/bin/qemu-system-x86_64 \
             -L {0}/share/qemu -L {0}/share/seabios",
            fetched("qemu/usr").display()
        ),
        _ => "qemu-system-x86_64".into(),
    };
    let mut nodes = String::new();
    for node in 0..2 {
        nodes += &format!(
            "-object memory-backend-ram,id=m{node},size=512M \
             -numa node,nodeid={node},memdev=m{node} \
             -numa cpu,node-id={node},socket-id={node} "
        );
    }
    format!(
        "{qemu} -nodefaults -display none -no-reboot -accel tcg,thread=single -M q35 -cpu Nehalem \
         -m 1024 -smp {cpus},sockets=2,cores={},threads=2 {nodes} \
         -device pxb-pcie,id=pxb,bus=pcie.0,bus_nr=128,numa_node=1 \
         -device pcie-root-port,id=rp0,bus=pxb,chassis=1 \
         -netdev tap,id=n0,ifname=tap0,script=no,downscript=no,vhost=off,queues=8 \
         -device virtio-net-pci,netdev=n0,bus=rp0,mq=on,vectors=18,rss=on,hash=on,romfile= \
         -netdev tap,id=n1,ifname=tap1,script=no,downscript=no,vhost=off \
         -device {second_nic},netdev=n1,bus=pcie.0,romfile=",
        cpus / 4
    )
}

impl Guest {
    /// Boots Debian's kernel of one `series`, with `programs` in /opt. `None`, reported as a skip,
    /// if it can't.
    pub fn boot(series: &str, cpus: usize, programs: &[&str]) -> Option<Self> {
        Self::boot_with("e1000e", series, cpus, programs)
    }

    pub fn boot_with_igb(series: &str, cpus: usize, programs: &[&str]) -> Option<Self> {
        if !fetched("qemu/ready").exists() {
            skip("scripts/fetch-guest has not unpacked a QEMU that has an igb");
            return None;
        }
        Self::boot_with("igb", series, cpus, programs)
    }

    fn boot_with(second_nic: &str, series: &str, cpus: usize, programs: &[&str]) -> Option<Self> {
        let kernel = fetched(series);
        if !kernel.join("ready").exists() {
            skip(&format!(
                "scripts/fetch-guest has not unpacked Linux {series}"
            ));
            return None;
        }
        if !require(&["qemu-system-x86_64", "busybox", "cpio", "strip"]) || !require(programs) {
            return None;
        }
        let Some(outside) = Host::new() else {
            skip("the guest's tap devices need root");
            return None;
        };
        let folder = tempfile::tempdir().unwrap();
        let (ours, theirs) = UnixStream::pair().unwrap();
        build_initramfs(folder.path(), &kernel, programs);
        let kernel = kernel.display();
        let files = folder.path().display();
        // `norandmaps` keeps a program at one address, so that QEMU translates it only once.
        let options = "console=ttyS0 quiet panic=-1 mitigations=off norandmaps cryptomgr.notests";
        // `--pdeathsig` kills QEMU with this thread, even if the test itself is killed.
        let mut qemu = outside.command(&format!(
            "setpriv --pdeathsig KILL {} -kernel {kernel}/vmlinux -initrd {files}/initramfs \
             -append '{options}' -serial file:{files}/console -chardev socket,id=line,fd=0 \
             -serial chardev:line",
            qemu_command(cpus, second_nic)
        ));
        qemu.stdin(Stdio::from(OwnedFd::from(theirs)))
            .stderr(File::create(folder.path().join("qemu")).unwrap());
        ours.set_read_timeout(Some(3 * PATIENCE)).unwrap();
        let mut guest = Self {
            qemu: qemu.spawn().unwrap(),
            serial: BufReader::new(ours),
            outside,
            folder,
        };
        // The command holds QEMU's end of the socket, which would hide QEMU's exit from a read.
        drop(qemu);
        assert_eq!(guest.read_line().trim(), "ready");
        for number in 0..2 {
            guest.outside.must(&format!(
                "sh -ec 'ip link set tap{number} addrgenmode none
                 ip address add 198.18.{}.1/24 dev tap{number}
                 ip link set tap{number} up'",
                number + 2
            ));
        }
        Some(guest)
    }

    fn read_line(&mut self) -> String {
        let mut line = String::new();
        if !matches!(self.serial.read_line(&mut line), Ok(1..)) {
            let log =
                |name: &str| fs::read_to_string(self.folder.path().join(name)).unwrap_or_default();
            panic!(
                "the guest fell silent:\n{}\n{}",
                log("qemu"),
                log("console")
            );
        }
        line
    }

    /// Runs a shell script in the guest. What it leaves in the background goes on.
    pub fn run(&mut self, script: &str) -> Finished {
        let header: Vec<usize> = self
            .send(script)
            .split_whitespace()
            .map(|number| number.parse().unwrap())
            .collect();
        let [status, stdout_len, stderr_len] = header[..] else {
            panic!("the guest answered with {header:?}")
        };
        let [stdout, stderr] = [stdout_len, stderr_len].map(|len| {
            let mut bytes = vec![0; len];
            self.serial.read_exact(&mut bytes).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        });
        Finished {
            line: script.into(),
            status: Some(status as i32),
            stdout,
            stderr,
        }
    }

    /// Returns the first line of the answer. The emulated port can lose characters, and the guest
    /// runs nothing then.
    fn send(&mut self, script: &str) -> String {
        let digits: String = script.bytes().map(|byte| format!("{byte:02x}")).collect();
        for _ in 0..3 {
            writeln!(self.serial.get_mut(), "{digits} {}", digits.len()).unwrap();
            let answer = self.read_line();
            if answer.trim() != "damaged" {
                return answer;
            }
        }
        panic!("the serial port keeps damaging this script: {script}")
    }

    /// Runs a script in which every command must succeed, and returns its output.
    #[track_caller]
    pub fn must(&mut self, script: &str) -> String {
        self.run(&format!("set -e\n{script}"))
            .expect_status(0)
            .stdout
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        let _ = self.qemu.kill();
        let _ = self.qemu.wait();
    }
}
