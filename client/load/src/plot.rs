//! Times against throughput, as SVG.

use std::error::Error;
use std::time::Duration;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use crate::Times;

/// Okabe and Ito's colours, which the colour-blind can tell apart.
const CURVES: [(&str, f64, RGBColor); 3] = [
    ("p99", 0.99, RGBColor(213, 94, 0)),
    ("p90", 0.9, RGBColor(0, 158, 115)),
    ("p50", 0.5, RGBColor(0, 114, 178)),
];
const INK: RGBColor = RGBColor(70, 70, 70);
const FONT: &str = "sans-serif";

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// One chart.
pub struct Panel<'a> {
    /// What the throughput counts, such as `Answers`.
    pub counted: &'a str,
    /// What the times are, such as `Latency`.
    pub timed: &'a str,
    pub target: Option<Duration>,
    /// They are joined in this order. Those with no times are left out.
    pub points: Vec<Point<'a>>,
}

/// One run.
pub struct Point<'a> {
    /// Written beside it, such as its number of clients.
    pub label: String,
    pub throughput: f64,
    pub times: &'a Times,
}

/// Draws the panels one below another.
pub fn plot(title: &str, panels: &[Panel<'_>]) -> Outcome<String> {
    let mut svg = String::new();
    let size = (860, 40 + 480 * panels.len() as u32);
    let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
    page.fill(&WHITE)?;
    let areas =
        (page.margin(12, 0, 0, 0).titled(title, (FONT, 20))?).split_evenly((panels.len(), 1));
    for (area, panel) in areas.into_iter().zip(panels) {
        draw(&area, panel)?;
    }
    page.present()?;
    drop(page);
    Ok(svg)
}

fn draw(area: &DrawingArea<SVGBackend<'_>, Shift>, panel: &Panel<'_>) -> Outcome<()> {
    let points: Vec<_> = (panel.points.iter())
        .filter(|x| !x.times.is_empty())
        .collect();
    let millis = |time: Duration| (time.as_secs_f64() * 1e3).max(1e-3);
    let place = |point: &Point<'_>, share| (point.throughput, millis(point.times.quantile(share)));

    let ends = points.iter().flat_map(|x| [place(x, 0.5), place(x, 0.99)]);
    let right = 1.08 * ends.clone().map(|(x, _)| x).fold(1.0, f64::max);
    let heights = ends.map(|(_, y)| y).chain(panel.target.map(millis));
    let low = heights.clone().reduce(f64::min).unwrap_or(1.0);
    let marks = marks(low, 1.25 * heights.reduce(f64::max).unwrap_or(1.0));
    let range = marks[0]..marks[marks.len() - 1];

    let mut chart = ChartBuilder::on(area)
        .margin(20)
        .x_label_area_size(48)
        .y_label_area_size(64)
        .build_cartesian_2d(0.0..right, range.log_scale().with_key_points(marks))?;
    chart
        .configure_mesh()
        .x_desc(format!("{} a second", panel.counted))
        .y_desc(format!("{} in ms", panel.timed))
        .x_label_formatter(&round)
        .y_label_formatter(&round)
        .label_style((FONT, 15, &INK))
        .max_light_lines(0)
        .bold_line_style(BLACK.mix(0.08))
        .axis_style(INK)
        .draw()?;

    let swatch = |style| move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style);
    for (name, quantile, colour) in CURVES {
        let curve = points.iter().map(|point| place(point, quantile));
        let style = colour.filled().stroke_width(2);
        (chart.draw_series(LineSeries::new(curve, style).point_size(3))?)
            .label(name)
            .legend(swatch(style));
    }
    if let Some(height) = panel.target.map(millis) {
        let line = DashedLineSeries::new([(0.0, height), (right, height)], 6, 4, INK.into());
        (chart.draw_series(line)?)
            .label("target")
            .legend(swatch(INK.into()));
    }

    // Under overload the points crowd together, so a label that would cover another is left out.
    let style = TextStyle::from((FONT, 14)).color(&INK);
    let (style, mut taken) = (style.pos(Pos::new(HPos::Right, VPos::Bottom)), Vec::new());
    for point in &points {
        let ((x, y), origin) = (
            chart.backend_coord(&place(point, 0.99)),
            area.get_base_pixel(),
        );
        let (x, y, label) = (x - origin.0, y - origin.1, &point.label);
        let left = x - 7 * label.len() as i32;
        let covers = |&(a, b, row): &(i32, i32, i32)| left < b && a < x && row.abs_diff(y) < 13;
        if !taken.iter().any(covers) {
            area.draw_text(label, &style, (x - 4, y - 4))?;
            taken.push((left, x, y));
        }
    }

    (chart.configure_series_labels())
        .position(SeriesLabelPosition::UpperLeft)
        .label_font((FONT, 15, &INK))
        .background_style(WHITE.mix(0.85))
        .draw()?;
    Ok(())
}

/// Those of 1, 2, 5, 10 and so on that span `low` to `high`.
fn marks(low: f64, high: f64) -> Vec<f64> {
    let decade = |power| [1.0, 2.0, 5.0].map(|digit| digit * 10f64.powi(power));
    let all: Vec<_> = (-4..12).flat_map(decade).collect();
    let index = |value| all.partition_point(|&mark| mark < value);
    all[index(low) - 1..=index(high)].to_vec()
}

fn round(value: &f64) -> String {
    ((value * 1e4).round() / 1e4).to_string()
}
