//! Converts times that the decoder cannot read to ISO 8601, and finds the order in a file's dates.

use std::borrow::Cow;

use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::Offset;

use super::{ImportOptions, stated_zone};
use crate::dates::{self, DateOrder, WrittenTime};

const DAY_MILLIS: f64 = 86_400_000.0;

/// How a file writes its times.
#[derive(Clone, Debug)]
pub(super) enum TimeFormat {
    Order(DateOrder),
    Pattern(String),
    /// Days since the end of 1899.
    Spreadsheet,
}

impl TimeFormat {
    pub(super) fn named(options: &ImportOptions) -> Option<Self> {
        match options.time_format.as_deref() {
            Some("excel") => Some(Self::Spreadsheet),
            Some(pattern) => Some(Self::Pattern(pattern.into())),
            None => options.date_order.map(Self::Order),
        }
    }

    /// The time in ISO 8601, or `None` if it needs no help.
    pub(super) fn to_iso(&self, text: &[u8]) -> Result<Option<String>, String> {
        let refuse = |why: &str| format!("the time {:.80?} {why}", String::from_utf8_lossy(text));
        let (local, offset) = match self {
            Self::Order(order) => {
                let Some(written) = WrittenTime::parse(text) else { return Ok(None) };
                let wrong = || refuse(&format!("is not {}; check --date-order", order.in_words()));
                (written.local(*order).ok_or_else(wrong)?, written.offset)
            }
            Self::Pattern(pattern) => by_pattern(pattern, text)
                .map_err(|why| refuse(&format!("does not fit --time-format {pattern:?}: {why}")))?,
            Self::Spreadsheet => {
                let wrong = || refuse("is not a spreadsheet's day number; check --time-format");
                (from_day_number(text).ok_or_else(wrong)?, None)
            }
        };
        Ok(Some(match offset.map(|offset| offset.to_timestamp(local)) {
            Some(instant) => instant.map_err(|_| refuse("is out of range"))?.to_string(),
            None => local.to_string(),
        }))
    }
}

fn by_pattern(pattern: &str, text: &[u8]) -> Result<(DateTime, Option<Offset>), jiff::Error> {
    let (mut pattern, mut text) = (Cow::from(pattern), String::from_utf8_lossy(text));
    // The library reads only English months, and no abbreviations of zones.
    if ["%b", "%B", "%h"].iter().any(|month| pattern.contains(month)) {
        pattern = pattern.replace("%B", "%b").into();
        text = replace_words(&text, |word| dates::english_month(word).map(String::from)).into();
    }
    if pattern.contains("%Z") {
        pattern = pattern.replace("%Z", "%z").into();
        text = replace_words(&text, |word| {
            let minutes = stated_zone::abbreviated(word)?.seconds() / 60;
            Some(format!("{:+03}{:02}", minutes / 60, minutes.abs() % 60))
        })
        .into();
    }
    let parts = BrokenDownTime::parse(&*pattern, &*text)?;
    Ok(match parts.timestamp() {
        Some(instant) => (Offset::UTC.to_datetime(instant), Some(Offset::UTC)),
        None => (parts.to_datetime()?, parts.offset()),
    })
}

/// `text` with each run of letters replaced, where `replacement` has something for it.
fn replace_words(mut text: &str, replacement: impl Fn(&str) -> Option<String>) -> String {
    let mut replaced = String::new();
    while let Some(start) = text.find(char::is_alphabetic) {
        let (before, rest) = text.split_at(start);
        let (word, rest) =
            rest.split_at(rest.find(|c: char| !c.is_alphabetic()).unwrap_or(rest.len()));
        replaced.extend([before, replacement(word).as_deref().unwrap_or(word)]);
        text = rest;
    }
    replaced + text
}

fn from_day_number(text: &[u8]) -> Option<DateTime> {
    let text = str::from_utf8(text).ok()?.replace(',', ".");
    // Spreadsheets disagree about the days before March 1900.
    let millis = text.parse::<f64>().ok().filter(|days| (61.0..1e6).contains(days))? * DAY_MILLIS;
    // The digits were rounded, so a whole minute or second that they allow is what was meant.
    let decimals = text.split_once('.').map_or(0, |(_, fraction)| fraction.len().min(20));
    let slack = DAY_MILLIS / 2.0 / 10f64.powi(decimals as i32);
    let mut rounded = [60_000.0, 1000.0].into_iter().map(|unit| (millis / unit).round() * unit);
    let millis = rounded.find(|it| (it - millis).abs() <= slack).unwrap_or(millis.round());
    let start = Date::constant(1899, 12, 30).to_datetime(Time::MIN);
    start.checked_add(SignedDuration::from_millis(millis as i64)).ok()
}

/// How a file's dates fare when they are read in one order.
#[derive(Clone, Copy, Default)]
struct Trial {
    impossible: u64,
    /// How often the next row was just past midnight, on the next day.
    midnights: u64,
    last: Option<DateTime>,
    range: Option<(DateTime, DateTime)>,
}

impl Trial {
    fn span(&self) -> SignedDuration {
        self.range.map(|(first, last)| last.duration_since(first)).unwrap_or_default()
    }
}

/// Gathers what the dates of a file show about their order.
#[derive(Default)]
pub(super) struct DateOrders {
    trials: [Trial; 3],
    /// The first date whose order is open, and the mark between its numbers.
    example: Option<(String, u8)>,
    /// Whether the order matters: it does not to `04/04/2024`.
    has_doubt: bool,
}

impl DateOrders {
    pub(super) fn add(&mut self, text: &[u8]) {
        let Some(written) = WrittenTime::parse(text) else { return };
        let (Some(mark), Some(meaning)) =
            (written.ambiguous_separator(), written.meanings().next())
        else {
            return;
        };
        self.example.get_or_insert_with(|| (String::from_utf8_lossy(text).into(), mark));
        for (trial, order) in self.trials.iter_mut().zip(DateOrder::ALL) {
            let Some(local) = written.local(order) else {
                trial.impossible += 1;
                continue;
            };
            self.has_doubt |= local != meaning;
            let last = trial.last.replace(local);
            trial.midnights += u64::from(last.is_some_and(|last| dates::is_overnight(last, local)));
            let (first, last) = trial.range.unwrap_or((local, local));
            trial.range = Some((first.min(local), last.max(local)));
        }
    }

    fn trial(&self, order: DateOrder) -> &Trial {
        &self.trials[order as usize]
    }

    /// The orders that the dates allow. A few damaged ones do not rule an order out.
    fn candidates(&self) -> Vec<DateOrder> {
        let fewest = self.trials.iter().map(|trial| trial.impossible).min().unwrap_or(0);
        let mut orders = DateOrder::ALL.to_vec();
        let is_allowed = |trial: &Trial| trial.last.is_some() && trial.impossible <= 4 * fewest;
        orders.retain(|&order| is_allowed(self.trial(order)));
        let most = orders.iter().map(|&order| self.trial(order).midnights).max().unwrap_or(0);
        orders.retain(|&order| 2 * self.trial(order).midnights >= most);
        orders
    }

    pub(super) fn is_settled(&self) -> bool {
        self.example.is_none() || self.candidates().len() == 1
    }

    /// Chooses the order and notes it, once there is no more to see. `None` if no date needs one.
    /// `stated` is the order that a header gives.
    pub(super) fn conclude(
        &self,
        stated: Option<DateOrder>,
        notes: &mut Vec<String>,
    ) -> Result<Option<DateOrder>, String> {
        use DateOrder::{DayFirst, YearFirst};

        let Some((example, mark)) = &self.example else { return Ok(None) };
        let mut orders = self.candidates();
        if let Some(stated) = stated.filter(|stated| orders.contains(stated)) {
            orders = vec![stated];
        }
        if *mark == b'.' && orders.contains(&DayFirst) {
            orders.retain(|&order| order != DateOrder::MonthFirst);
        }
        // Days that are taken for two-digit years scatter the rows over decades.
        if let [first, .., YearFirst] = orders[..] {
            let span = |order| self.trial(order).span().as_secs();
            if span(first) > 20 * span(YearFirst) {
                // So do yearly rows, and only with dashes is the year usually first.
                orders.retain(|&order| order == YearFirst || *mark != b'-');
            } else if *mark != b'-' || span(YearFirst) > 20 * span(first) {
                orders.pop();
            }
        }
        if let [order] = orders[..] {
            notes.push(format!(
                "Dates such as {example:?} are read as {}. Change that with --date-order.",
                order.in_words()
            ));
            return Ok(Some(order));
        }
        if !self.has_doubt && self.trials.iter().all(|it| it.impossible == 0 || it.last.is_none()) {
            return Ok(None);
        }
        let list = |word: fn(DateOrder) -> &'static str, between| {
            orders.iter().copied().map(word).collect::<Vec<_>>().join(between)
        };
        Err(format!(
            "dates such as {example:?} may be {}, and nothing in the file settles the order; give \
             --date-order {}",
            list(DateOrder::in_words, " or "),
            list(DateOrder::name, " or --date-order ")
        ))
    }
}
