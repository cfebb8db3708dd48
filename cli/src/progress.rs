//! Shows on standard error how far a long command has come.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};
use quire_model::Progress;

use crate::print::warn;

const LINE_EVERY: Duration = Duration::from_secs(10);

pub struct Bar {
    /// Drawn only on a terminal.
    pub bar: ProgressBar,
    /// Present if lines are printed in its place.
    last_line: Option<Mutex<Instant>>,
}

impl Bar {
    pub fn on_terminal() -> Self {
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
        let bar = ProgressBar::no_length().with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Self { bar: bar.with_finish(ProgressFinish::AndClear), last_line: None }
    }

    /// For a command that often runs as a job, whose log then gets a line now and then.
    pub fn or_lines() -> Self {
        let Self { bar, .. } = Self::on_terminal();
        Self { last_line: bar.is_hidden().then(|| Instant::now().into()), bar }
    }

    fn line_after(&self, pause: Duration) {
        if let Some(mut last) =
            self.last_line.as_ref().and_then(|last| last.lock().ok()).filter(|last| last.elapsed() >= pause)
        {
            *last = Instant::now();
            let (done, all) = (HumanBytes(self.bar.position()), HumanBytes(self.bar.length().unwrap_or(0)));
            warn(&format!("{}: {done} of {all}", self.bar.message()));
        }
    }
}

impl Progress for Bar {
    fn start(&self, pass: &'static str, bytes: u64) {
        self.bar.reset();
        self.bar.set_length(bytes);
        self.bar.set_message(pass);
        self.line_after(Duration::ZERO);
    }

    fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        self.line_after(LINE_EVERY);
    }
}
