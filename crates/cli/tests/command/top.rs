//! `top` in a real terminal, and into a pipe.

use shortwire_testbed::{Bed, Process, SERVER_IP, require, wait_for};

use crate::support::*;

#[test]
fn the_terminal_is_restored_however_it_ends() {
    if !require(&["tmux"]) {
        return;
    }
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().display();
    let tmux = |args: &str| {
        Process::spawn(&format!("tmux -S {path}/socket -f /dev/null {args}"))
            .finish()
            .expect_status(0)
            .stdout
    };
    for ending in ["q", "C-c", "TERM", "HUP", "QUIT"] {
        let script = format!(
            "stty -g >{path}/before; sh -c 'echo $$ >{path}/pid; exec {SHORTWIRE} top --interval \
             200ms'; echo status $?; stty -g | cmp - {path}/before && echo restored; read -r line"
        );
        tmux(&format!(
            "new-session -d -s {ending} -x 80 -y 24 {}",
            shlex::try_quote(&script).unwrap()
        ));
        let shown = |text: &str| {
            wait_for(text, || {
                Some(tmux(&format!("capture-pane -p -t {ending}")))
                    .filter(|screen| screen.contains(text))
            })
        };
        assert_mentions(&shown("FINDINGS"), &["INTERFACE", "SOFTIRQ", "SOCKET"]);
        if ending.len() <= 3 && ending != "HUP" {
            tmux(&format!("send-keys -t {ending} {ending}"));
        } else {
            Process::spawn(&format!("sh -c 'kill -{ending} $(cat {path}/pid)'"))
                .finish()
                .expect_status(0);
        }
        assert_eq!(shown("restored").trim(), "status 0\nrestored");
        assert_eq!(
            tmux(&format!(
                "display-message -p -t {ending} '#{{alternate_on}} #{{cursor_flag}} \
                 #{{wrap_flag}}'"
            ))
            .trim(),
            "0 1 1"
        );
    }
    tmux("kill-server");
}

#[test]
fn a_pipe_gets_plain_lines_with_true_rates() {
    despite_steal(|| {
        let Some(bed) = Bed::new() else { return };
        let _server = Server::start_in(&bed.server, "--workers 1");
        let mut load = bed.client.spawn(&format!(
            "{SHORTWIRE} load {SERVER_IP} --rate 5k --duration 60s"
        ));
        load.wait_for_progress();
        let top = run_in(&bed.server, "top");
        assert_eq!(top["queues"][0]["interface"], "eth0", "{top}");
        let rate = top["queues"][0]["received_per_s"].as_f64().unwrap();
        assert_timing!((4500.0..5500.0).contains(&rate), "{top}");
        let text = bed
            .server
            .must(&format!("{SHORTWIRE} top --interval 100ms --count 3"));
        assert!(
            text.matches("UDP [::]:4321").count() >= 3 && !text.contains('\u{1b}'),
            "{text}"
        );
        assert_eq!(
            bed.server
                .must(&format!(
                    "sh -c '{SHORTWIRE} top --interval 100ms | head -n 1'"
                ))
                .lines()
                .count(),
            1
        );
    });
}

#[test]
fn it_ends_when_its_terminal_closes() {
    if require(&["python3"]) {
        let program = format!(
            "import os, pty
pid, terminal = pty.fork()
args = ['shortwire', 'top', '--interval', '100ms', '--duration', '100s']
if pid == 0: os.execve('{SHORTWIRE}', args, {{}})
while b'FINDINGS' not in os.read(terminal, 99999): pass
os.close(terminal)
os.waitpid(pid, 0)"
        );
        Process::spawn(&python(&program)).finish().expect_status(0);
    }
}
