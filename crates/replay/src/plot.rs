//! Allocation curves as SVG. It holds numbers and our own words, and nothing from a user's file.

use crate::cluster::Outcome;
use crate::policy::Policy;

/// The area inside the axes: left, top, width and height.
const AREA: [f64; 4] = [60.0, 20.0, 560.0, 300.0];
const MAX_POINTS: usize = 250;

/// Told apart also by those who confuse red and green.
const COLOURS: [&str; 5] = ["#0072b2", "#e69f00", "#009e73", "#d55e00", "#777777"];

struct Axis {
    from: f64,
    to: f64,
    step: f64,
}

impl Axis {
    fn over(least: f64, most: f64) -> Self {
        let span = (most - least).max(1.0);
        let steps = [1.0, 2.0, 5.0, 10.0].map(|it| it * 10f64.powf((span / 7.0).log10().floor()));
        let step = steps.into_iter().find(|step| span / step <= 7.0).unwrap_or(span);
        let from = (least / step).floor() * step;
        Self { from, to: ((most / step - 0.05).ceil() * step).max(from + step), step }
    }

    fn fraction(&self, value: f64) -> f64 {
        (value - self.from) / (self.to - self.from)
    }

    fn ticks(&self) -> impl Iterator<Item = f64> {
        let ticks =
            (0..).map(|at| (100.0 * (self.from + f64::from(at) * self.step)).round() / 100.0);
        ticks.take_while(|tick| *tick < self.to + self.step / 2.0)
    }
}

/// Policies differ only near the top, so each curve is shown from 85 % of the lowest peak.
pub fn svg(curves: &[(Policy, Outcome)], x_title: &str) -> String {
    let [left, top, width, height] = AREA;
    let peak =
        |(_, it): &(Policy, Outcome)| it.curve.iter().map(|point| point.1).fold(0.0, f64::max);
    let floor = 0.85 * curves.iter().map(peak).fold(100.0, f64::min);
    let shown = |outcome: &Outcome| -> Vec<_> {
        let points = outcome.curve.iter().copied().skip_while(|point| point.1 < floor);
        points.clone().step_by(points.count().div_ceil(MAX_POINTS).max(1)).collect()
    };
    let lines: Vec<_> = curves.iter().map(|(policy, outcome)| (policy, shown(outcome))).collect();
    let axis = |of: fn(&(f64, f64)) -> f64| {
        let values = || lines.iter().flat_map(|(_, points)| points).map(of);
        Axis::over(values().reduce(f64::min).unwrap_or(0.0), values().fold(0.0, f64::max))
    };
    let (across, up) = (axis(|point| point.0), axis(|point| point.1));
    let (x, y) =
        (|it| left + width * across.fraction(it), |it| top + height * (1.0 - up.fraction(it)));
    let (right, bottom) = (left + width, top + height);

    let mut parts = vec![
        r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 720 370" font-family="sans-serif" font-size="13">"#.to_owned(),
        r#"<title>GPU allocation by policy</title><rect width="720" height="370" fill="white"/>"#.to_owned(),
        format!(r#"<text x="{}" y="360" text-anchor="middle">{x_title}</text>"#, left + width / 2.0),
        format!(r#"<text transform="translate(18 {}) rotate(-90)" text-anchor="middle">GPUs allocated, %</text>"#, top + height / 2.0),
    ];
    parts.extend(up.ticks().map(|tick| {
        let (y, end) = (y(tick), left - 8.0);
        format!(r##"<path d="M{left} {y:.1}H{right}" stroke="#ddd"/><text x="{end}" y="{y:.1}" dy="4" text-anchor="end">{tick}</text>"##)
    }));
    parts.extend(across.ticks().map(|tick| {
        format!(
            r#"<text x="{:.1}" y="{bottom}" dy="18" text-anchor="middle">{tick}</text>"#,
            x(tick)
        )
    }));
    for (row, ((policy, points), colour)) in lines.iter().zip(COLOURS.iter().cycle()).enumerate() {
        let points: Vec<_> =
            points.iter().map(|it| format!("{:.1},{:.1}", x(it.0), y(it.1))).collect();
        let (points, row) = (points.join(" "), 40 + 20 * row);
        parts.push(format!(
            r#"<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>"#
        ));
        parts.push(format!(r#"<text x="{right}" dx="14" y="{row}" fill="{colour}" font-weight="bold">{policy}</text>"#));
    }
    parts.join("\n") + "\n</svg>\n"
}
