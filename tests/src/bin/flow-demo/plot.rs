//! Draws each spine's throughput over time, with the program's phases behind it.

use anyhow::{Context, Result};
use ckpt_tests::flow::Recording;
use plotters::{coord::Shift, prelude::*};
use std::path::Path;

/// Each point is the mean over this many seconds.
const STEP: f64 = 0.1;
/// Each spine has a colour, and the phases of the primitive that is pinned to it a light shade of that.
const COLOURS: [RGBColor; 2] = [RGBColor(0, 90, 181), RGBColor(220, 90, 0)];
const FONT: &str = "sans-serif";

/// Draws a panel for each recording, one below the other and on one scale.
pub fn draw(path: &Path, recordings: &[(&str, &Recording)]) -> Result<()> {
    let page = SVGBackend::new(path, (900, 280 * recordings.len() as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    let curves: Vec<_> = recordings.iter().map(|(_, recording)| throughput(recording)).collect::<Result<_>>()?;
    let highest = curves.iter().flatten().flatten().map(|&(_, rate)| rate).fold(0.0, f64::max);
    for ((panel, (title, recording)), curves) in
        page.split_evenly((recordings.len(), 1)).iter().zip(recordings).zip(curves)
    {
        draw_panel(panel, title, recording, curves, highest * 1.2)?;
    }
    Ok(page.present()?)
}

/// Pairs of seconds since the first phase began, and Mbit/s.
type Curve = Vec<(f64, f64)>;

fn throughput(recording: &Recording) -> Result<[Curve; 2]> {
    let origin = recording.phases.first().context("the program has reported no phase")?.start;
    let steps = ((recording.phases[recording.phases.len() - 1].end - origin) / STEP) as u32;
    let point = |spine: usize, step: u32| {
        let start = f64::from(step) * STEP;
        let bytes = recording.bytes_between(origin + start, origin + start + STEP)[spine];
        (start + STEP / 2.0, (bytes * 8e-6 / STEP).round())
    };
    Ok([0, 1].map(|spine| (0..steps).map(|step| point(spine, step)).collect()))
}

fn draw_panel(
    panel: &DrawingArea<SVGBackend, Shift>,
    title: &str,
    recording: &Recording,
    curves: [Curve; 2],
    top: f64,
) -> Result<()> {
    let origin = recording.phases[0].start;
    let seconds = curves[0].len() as f64 * STEP;
    let mut builder = ChartBuilder::on(panel);
    builder.caption(title, (FONT, 20)).margin(8).margin_right(100).x_label_area_size(36).y_label_area_size(56);
    let mut chart = builder.build_cartesian_2d(0.0..seconds, 0.0..top)?;
    let whole_number = |value: &f64| format!("{value:.0}");
    let mut axes = chart.configure_mesh();
    axes.disable_mesh().x_desc("seconds").y_desc("Mbit/s").y_labels(6).y_label_formatter(&whole_number);
    axes.label_style((FONT, 14)).draw()?;
    for phase in &recording.phases {
        let (name, colour) =
            if phase.primitive == "bcast" { ("MPI_Bcast", COLOURS[0]) } else { ("MPI_Reduce", COLOURS[1]) };
        let corners = [(phase.start - origin, top), (phase.end - origin, 0.0)];
        chart.draw_series([Rectangle::new(corners, colour.mix(0.1).filled())])?;
        chart.draw_series([EmptyElement::at(corners[0]) + Text::new(name, (4, 4), (FONT, 14))])?;
    }
    for (spine, (curve, colour)) in (1..).zip(curves.into_iter().zip(COLOURS)) {
        chart.draw_series(LineSeries::new(curve, colour.stroke_width(2)))?;
        let legend = (FONT, 16).into_font().color(&colour);
        panel.draw_text(&format!("\u{2014} spine{spine}"), &legend, (812, 40 + 24 * spine))?;
    }
    Ok(())
}
