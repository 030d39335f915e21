//! How progress looks on a terminal. Elsewhere these draw nothing.

use indicatif::{ProgressBar, ProgressStyle};
use std::time::Duration;

pub fn bytes(task: String, total: u64) -> ProgressBar {
    let bar = ProgressBar::new(total).with_prefix(task);
    update_bytes(&bar, 0, Some(total));
    bar
}

/// Shows `bytes` of a `total`, or with none just that work goes on. It leaves room for a message in 80 columns.
pub fn update_bytes(bar: &ProgressBar, bytes: u64, total: Option<u64>) {
    let plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
    let colour = if plain { "" } else { ".cyan" };
    let amount = match total {
        Some(_) => format!("[{{bar:16{colour}}}] {{bytes}}/{{total_bytes}}"),
        None => "[{spinner}] {bytes} so far,".into(),
    };
    bar.set_style(style(&format!("{{prefix}} {amount} {{wide_msg}}")).progress_chars("=> ").tick_chars("|/-\\ "));
    bar.update(|state| {
        state.set_len(total.unwrap_or(bytes));
        state.set_pos(bytes);
    });
}

/// A spinner, for work that another process does.
pub fn waiting(task: &'static str) -> ProgressBar {
    let spinner = ProgressBar::new_spinner().with_style(style("ckpt: {prefix} ({elapsed})")).with_prefix(task);
    spinner.enable_steady_tick(Duration::from_millis(250));
    spinner
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar())
}
