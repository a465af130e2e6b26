//! `shortwire top`.

use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;

use crossterm::style::{Attribute, Print, SetAttribute};
use crossterm::{cursor, execute, queue, terminal};
use shortwire_base::{Context, Result};
use shortwire_measure::nanos;
use shortwire_model::Document;
use shortwire_model::top::Top;
use shortwire_monitor::DropReasons;
use shortwire_remote::jobs::sleep_until;
use shortwire_report::text;
use shortwire_sys::{clock, poll, stop::Stop};

use crate::Status;
use crate::args::TopArgs;
use crate::output::Output;

/// How soon a new size is noticed.
const GLANCE_NS: u64 = 100_000_000;
/// With Ctrl-C, Ctrl-D and Ctrl-\, which are plain keys in raw mode.
const LEAVING_KEYS: &[u8] = b"qQ\x03\x04\x1c";

/// Has the terminal until it is dropped, which also happens on an error or a panic.
struct Screen {
    has_keys: bool,
}

impl Screen {
    fn enter() -> io::Result<Self> {
        let screen = Self {
            has_keys: io::stdin().is_terminal(),
        };
        if screen.has_keys {
            terminal::enable_raw_mode()?;
        }
        execute!(
            io::stdout(),
            terminal::EnterAlternateScreen,
            terminal::DisableLineWrap,
            cursor::Hide,
            cursor::MoveTo(0, 0),
            Print("sampling ... (q leaves)")
        )?;
        Ok(screen)
    }

    fn draw(&self, top: &Top) -> io::Result<()> {
        // A serial console may not know its size.
        let (width, height) = terminal::size()
            .ok()
            .filter(|&(width, height)| width > 0 && height > 0)
            .unwrap_or((80, 24));
        let lines = text::screen(top, width.into(), height.into());
        let mut frame = Vec::new();
        for row in 0..height {
            let (line, is_heading) = lines.get(usize::from(row)).cloned().unwrap_or_default();
            let (style, padding) = if is_heading {
                (Attribute::Reverse, usize::from(width))
            } else {
                (Attribute::Reset, 0)
            };
            queue!(
                frame,
                cursor::MoveTo(0, row),
                terminal::Clear(terminal::ClearType::UntilNewLine),
                SetAttribute(style),
                Print(format!("{line:<padding$}")),
                SetAttribute(Attribute::Reset)
            )?;
        }
        io::stdout()
            .write_all(&frame)
            .and_then(|()| io::stdout().flush())
    }

    /// The keys are read here, because crossterm's own reader spins for ever on a terminal that has
    /// closed.
    fn wait(&self, deadline_ns: u64, shown: Option<&Top>, stop: &Stop) -> io::Result<()> {
        let size = terminal::size().ok();
        let keyboard = io::stdin();
        while let Some(ns @ 1..) = deadline_ns.checked_sub(clock::now_ns())
            && !stop.is_raised()
        {
            let sources = [self.has_keys.then(|| keyboard.as_fd()), Some(stop.as_fd())];
            if let [true, _] = poll::wait_readable(sources, Some(ns.min(GLANCE_NS)))? {
                let mut keys = [0; 64];
                let len = keyboard.lock().read(&mut keys).unwrap_or(0);
                if len == 0 || keys[..len].iter().any(|key| LEAVING_KEYS.contains(key)) {
                    stop.raise();
                }
            }
            if let Some(top) = shown
                && terminal::size().ok() != size
                && !stop.is_raised()
            {
                self.draw(top)?;
                return self.wait(deadline_ns, shown, stop);
            }
        }
        Ok(())
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // These fail only if the terminal has gone.
        let _ = execute!(
            io::stdout(),
            cursor::Show,
            terminal::EnableLineWrap,
            terminal::LeaveAlternateScreen
        );
        let _ = terminal::disable_raw_mode();
    }
}

pub fn run(args: &TopArgs) -> Result<Status> {
    let mut output = Output::prepare(&args.output)?;
    let place = args.scope.scope().place()?;
    let stop = crate::stop_on_signals()?;
    stop.raise_on_quit().doing("handle signals")?;
    let is_json = output.prints_json();
    let frames = match args.count {
        Some(count) => count,
        None if is_json && args.duration.is_none() => 1,
        None => u64::MAX,
    };
    let mut drops = DropReasons::start(&place);
    let mut before = place.snapshot()?;
    let is_interactive = !is_json
        && io::stdout().is_terminal()
        && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
    let screen = if is_interactive {
        Screen::enter().ok()
    } else {
        None
    };
    let end_ns = args.duration.map_or(u64::MAX, |duration| {
        clock::now_ns().saturating_add(nanos(duration))
    });
    let mut last: Option<Top> = None;
    for _ in 0..frames {
        let deadline_ns = clock::now_ns()
            .saturating_add(nanos(args.interval))
            .min(end_ns);
        match &screen {
            Some(screen) => screen
                .wait(deadline_ns, last.as_ref(), &stop)
                .doing("use the terminal")?,
            None => sleep_until(deadline_ns, &stop)?,
        }
        if stop.is_raised() && last.is_some() {
            break;
        }
        let extras = drops.take(&place);
        let now = place.snapshot()?;
        let top = last.insert(shortwire_host::top::frame(
            &before, &now, args.goal, extras,
        )?);
        before = now;
        let shown = match &screen {
            Some(screen) => screen.draw(top),
            None if is_json => Ok(()),
            None => writeln!(
                io::stdout(),
                "{}",
                text::document(&Document::Top(Box::new(top.clone())))
            ),
        };
        match shown {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => break,
            other => other.doing("print the frame")?,
        }
        // A last frame of a few milliseconds would be only noise.
        if stop.is_raised() || clock::now_ns().saturating_add(nanos(args.interval) / 2) >= end_ns {
            break;
        }
    }
    drop(screen);
    let document = Document::Top(Box::new(last.unwrap_or_default()));
    if is_json {
        output.deliver(&document, &[])?;
    } else {
        output.save(&document)?;
    }
    Ok(Status::Done)
}
