//! Collects pairs of measurements, and prints their medians and ratios.

use ckpt_tests::measure::median;
use std::fmt;
use std::process::{Command, Stdio};
use std::time::Instant;

/// For each measure, the pairs of `ckpt`'s figure and the baseline's.
#[derive(Default)]
pub struct Table(Vec<(String, Vec<[f64; 2]>)>);

impl Table {
    pub fn add(&mut self, measure: &str, ours: f64, baseline: f64) {
        eprintln!("{measure}: {ours:.4} against {baseline:.4}");
        match self.0.iter_mut().find(|row| row.0 == measure) {
            Some(row) => row.1.push([ours, baseline]),
            None => self.0.push((measure.to_owned(), vec![[ours, baseline]])),
        }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{:44}{:>10}{:>10}{:>7}  range", "", "ckpt", "baseline", "ratio")?;
        for (measure, pairs) in &self.0 {
            let ours = median(pairs.iter().map(|pair| pair[0]));
            let baseline = median(pairs.iter().map(|pair| pair[1]));
            let ratios = pairs.iter().map(|pair| pair[0] / pair[1]);
            let ratio = median(ratios.clone());
            let least = ratios.clone().fold(f64::INFINITY, f64::min);
            let most = ratios.fold(f64::NEG_INFINITY, f64::max);
            writeln!(out, "{measure:44}{ours:10.3}{baseline:10.3}{ratio:7.2}  {least:.2} to {most:.2}")?;
        }
        Ok(())
    }
}

/// Runs `command`, which must succeed, and returns the seconds that it took.
pub fn time(mut command: Command) -> f64 {
    let start = Instant::now();
    let output = command.stdout(Stdio::null()).output().expect("the command starts");
    let seconds = start.elapsed().as_secs_f64();
    assert!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    seconds
}
