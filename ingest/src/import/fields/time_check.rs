//! What a time field's first values show: how to read them, or that they would be misread.

use bson::Bson;
use sonde_model::Precision;

use super::Fields;
use super::calendar::{self, is_date};
use crate::dates;
use crate::import::stated_zone;
use crate::names::{self, CLOCK_NAMES, HOUR_NAMES};
use crate::time::{self, BadTime};

/// Seconds since 1970 in 2001, and the number from which the size alone means milliseconds.
const RECENT_SECONDS: std::ops::Range<f64> = 1e9..1e11;

fn are_at_most(values: &[Bson], most: f64) -> bool {
    calendar::latest(values).is_some_and(|latest| latest <= most)
}

/// `12h00` or `12-00-00`.
fn is_clock_without_colons(text: &str) -> bool {
    let has_seconds = text.matches(['-', '_']).count() == 2;
    let marks = if has_seconds { ['-', '_'] } else { ['h', 'H'] };
    text.contains(marks) && dates::is_clock(text.replace(marks, ":").as_bytes())
}

/// The chosen time field, beside the other fields of the first rows.
pub(crate) struct TimeField<'f> {
    fields: &'f Fields,
    name: &'f str,
    values: &'f [Bson],
}

impl<'f> TimeField<'f> {
    pub(crate) fn new(fields: &'f Fields, name: &'f str) -> Self {
        Self { fields, name, values: fields.of(name) }
    }

    fn others(&self) -> impl Iterator<Item = (&str, &[Bson])> {
        self.fields.all().filter(|(path, _)| *path != self.name)
    }

    fn has_date_elsewhere(&self) -> bool {
        self.others().any(|(path, values)| {
            names::is_among(path, &[&["date", "day"]]) || values.first().is_some_and(is_date)
        })
    }

    /// The unit in its name, if its numbers are too small for their size to tell it.
    pub(crate) fn unit(&self) -> Option<Precision> {
        let is_small = calendar::latest(self.values)? < RECENT_SECONDS.start;
        names::time_unit(self.name).filter(|_| is_small && !self.has_date_elsewhere())
    }

    /// The one pattern that its digits fit, if they are dates.
    pub(crate) fn pattern(&self) -> Option<&'static str> {
        let [pattern] = calendar::patterns(self.values)[..] else { return None };
        Some(pattern)
    }

    /// Whether its numbers are so small that they probably count from the start of a run.
    pub(crate) fn is_early(&self) -> bool {
        calendar::latest(self.values).is_some_and(|latest| latest < calendar::EARLY)
    }

    /// Refuses numbers that do not count from 1970. `flag` is how the user says that they do.
    pub(crate) fn check_numbers(&self, is_guessed: bool, flag: &str) -> Result<(), String> {
        let Self { name, values, .. } = *self;
        if let Some(what) = calendar::other_meaning(values, self.has_date_elsewhere(), is_guessed) {
            let patterns = calendar::patterns(values).join(" or ");
            return Err(format!(
                "the numbers in {name:?}, such as {:.40}, look like {what}, and would be misread \
                 as time since 1970; write them like 2024-06-15T12:00:00Z, or import them with a \
                 --time-format such as {}, or in a file give --time-field for a date and again for \
                 its time of day, or if they do count from 1970, say so with {flag}",
                values[0].to_string(),
                if patterns.is_empty() { "%Y%m%d or excel" } else { &patterns }
            ));
        }
        let are_seconds = calendar::latest(values).is_some_and(|it| it < RECENT_SECONDS.end);
        match names::time_unit(name).filter(|_| are_seconds) {
            Some(unit) => Err(format!(
                "the numbers in {name:?} would be read as seconds, which its name contradicts; \
                 give --time-unit {}, or if they are seconds, {flag}",
                unit.name()
            )),
            None => Ok(()),
        }
    }

    /// Refuses text of which none can be read as a time.
    pub(crate) fn check_spelling(&self) -> Result<(), String> {
        let is_unread = |value: &Bson| {
            value.as_str().is_some_and(|text| text.contains(char::is_numeric))
                && time::from_utc(value) == Err(BadTime::Unreadable)
        };
        match self.values.first() {
            Some(first) if self.values.iter().all(is_unread) => Err(format!(
                "the times in {:?}, such as {:.60}, are not in a known spelling; give their \
                 pattern with --time-format, like '%d-%b-%Y %H:%M' for 15-Okt-2024 12:00 or \
                 '%Y-%m-%d %H:%M %Z' for 2024-06-15 12:00 CEST, or give --timezone if the zone \
                 has a column of its own",
                self.name,
                first.to_string()
            )),
            _ => Ok(()),
        }
    }

    /// Refuses to guess at dates while another field has times of day, whatever its name.
    pub(crate) fn check_clock_beside(&self) -> Result<(), String> {
        if !self.has_only_days() {
            return Ok(());
        }
        let is_clock = |path: &str, value: &Bson| {
            let is_named = names::is_among(names::undecorated(path), &[CLOCK_NAMES, HOUR_NAMES]);
            value.as_str().is_some_and(|text| {
                dates::starts_with_clock(text.as_bytes())
                    || is_clock_without_colons(text) && !is_date(value)
                    || is_named && text.starts_with(|first: char| first.is_ascii_digit())
            })
        };
        let counts_hours = |path: &str, values: &[Bson]| {
            (names::is_among(path, &[names::PERIOD_NAMES])
                || stated_zone::abbreviated(path).is_some())
                && are_at_most(values, 2400.0)
                && values.iter().all(|value| value.as_f64().is_none())
                && self.values.windows(2).any(|pair| pair[0] == pair[1])
        };
        let mut others = self.others();
        let found = others.find(|(path, all)| {
            all.first().is_some_and(|it| is_clock(path, it)) || counts_hours(path, all)
        });
        let Some((clock, _)) = found else { return Ok(()) };
        let date = self.name;
        Err(format!(
            "the times in {date:?} are dates, and {clock:?} may be their time of day; in a \
             file, join them with --time-field {date:?} --time-field {clock:?}, and a --time-format if \
             they are spelled unusually; if the dates are the whole time, give only the first"
        ))
    }

    /// Refuses times that leave a part to another field. `flag` is how the user says they do not.
    pub(crate) fn check_parts(&self, flag: &str) -> Result<(), String> {
        let Some(why) = self.lacking_part() else { return Ok(()) };
        Err(format!(
            "the times in {:?} {why}; write each whole in one field, like 2024-06-15T12:00:00Z, \
             or if they are right as they are, say so with {flag}",
            self.name
        ))
    }

    fn lacking_part(&self) -> Option<String> {
        let all = |values: &[Bson], test: fn(&[u8]) -> bool| {
            let passes = |value: &Bson| value.as_str().is_some_and(|text| test(text.as_bytes()));
            !values.is_empty() && values.iter().all(passes)
        };
        let texts = self.values.iter().filter_map(|value| Some(value.as_str()?.as_bytes()));
        if let Some((half, _)) = self.others().find(|(_, values)| all(values, dates::is_am_pm))
            && dates::lack_am_pm(texts)
        {
            return Some(format!("have their AM or PM in {half:?}"));
        }
        // A clock that was never set also starts in 1970.
        if all(self.values, |text| dates::without_day_zero(text) != text)
            && (self.has_date_elsewhere() || !all(self.values, |text| text.starts_with(b"1970")))
        {
            return Some("are on a spreadsheet's day zero, so they lack their date".into());
        }
        let clock = self.clock_elsewhere().filter(|_| self.has_only_days())?;
        Some(format!(
            "are dates, with their time of day in {clock:?} (in a file, --time-field {:?} \
             --time-field {clock:?} joins them)",
            self.name
        ))
    }

    fn has_only_days(&self) -> bool {
        let is_bare = |text: &str| {
            dates::is_bare_date(text)
                || text.len() == 8 && dates::is_date(format!("{text} 0:00").as_bytes())
        };
        let is_day = |value: &Bson| match value {
            Bson::String(text) => is_bare(text),
            Bson::Int32(digits) => is_bare(&digits.to_string()),
            _ => false,
        };
        !self.values.is_empty() && self.values.iter().all(is_day)
    }

    /// Refuses a spreadsheet's whole days, if another field has their time of day.
    pub(crate) fn check_day_numbers(&self) -> Result<(), String> {
        let are_whole =
            !self.values.is_empty() && self.values.iter().all(|it| it.as_i32().is_some());
        let Some(clock) = self.clock_elsewhere().filter(|_| are_whole) else { return Ok(()) };
        Err(format!(
            "the numbers in {:?} are whole days, with their time of day in {clock:?}; save them \
             as dates, or if they are the whole time, rename {clock:?}",
            self.name
        ))
    }

    fn clock_elsewhere(&self) -> Option<&str> {
        let is_clock = |value: &Bson| {
            let text = value.as_str().unwrap_or_default().as_bytes();
            dates::is_clock(text) || dates::starts_with_clock(text)
        };
        let found = self.others().find(|(path, values)| {
            let name = names::undecorated(path);
            // `hr` is also a heart rate.
            let counts = names::is_among(name, &[HOUR_NAMES, &["minute", "minuteofday"]])
                && names::normalize(name) != "hr";
            counts && are_at_most(values, 2400.0)
                || names::is_among(name, &[CLOCK_NAMES])
                    && (values.first().is_some_and(is_clock) || are_at_most(values, 240_000.0))
        });
        found.map(|(path, _)| path)
    }
}
