//! Dates as people and spreadsheets write them: `15/06/2024 2:00 PM`, `15 Jun 2024`, `18.00.00`.

use jiff::SignedDuration;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::Offset;

use crate::width::to_half_width;

/// English, then German, French, Spanish, Italian, Portuguese, Dutch and Scandinavian where they
/// differ. Only a `%b` in `--time-format` reads the others.
const MONTHS: [&str; 12] = [
    "january jänner janvier enero gennaio janeiro januari",
    "february février fevrier febrero febbraio fevereiro februari",
    "march märz maerz mrz mars marzo março maart mrt marts",
    "april avril abril aprile",
    "may mai mayo maggio maio mei maj",
    "june juni juin junio giugno junho",
    "july juli juillet julio luglio julho",
    "august août aout agosto augustus augusti",
    "september septembre septiembre settembre setembro",
    "october oktober octobre octubre ottobre outubro",
    "november novembre noviembre novembro",
    "december dezember décembre decembre diciembre dicembre dezembro desember",
];
const WEEKDAYS: [&str; 7] =
    ["monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday"];
/// Each half of the day, with its first hour.
const AM_PM: [(&str, i32); 4] = [("am", 0), ("a.m.", 0), ("pm", 12), ("p.m.", 12)];
/// As in POSIX, a two-digit year from this one on is in the 1900s.
pub(crate) const PIVOT_YEAR: i32 = 69;
/// What spreadsheets, and programs that read them, put before a time of day that has no date.
const DAY_ZERO: [&str; 11] = [
    "1899-12-30",
    "1899-12-31",
    "1899/12/30",
    "1900-01-01",
    "1970-01-01",
    "12/30/1899",
    "12/31/1899",
    "30/12/1899",
    "31/12/1899",
    "30.12.1899",
    "31.12.1899",
];

/// Which of a date's three numbers is which.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DateOrder {
    DayFirst,
    MonthFirst,
    YearFirst,
}

impl DateOrder {
    pub(crate) const ALL: [Self; 3] = [Self::DayFirst, Self::MonthFirst, Self::YearFirst];

    /// As `--date-order` takes it.
    pub(crate) fn name(self) -> &'static str {
        ["dmy", "mdy", "ymd"][self as usize]
    }

    pub(crate) fn in_words(self) -> &'static str {
        ["day, month, year", "month, day, year", "year, month, day"][self as usize]
    }
}

/// A run of digits.
#[derive(Clone, Copy, Debug)]
struct Number {
    value: i32,
    digits: usize,
}

#[derive(Clone, Copy, Debug)]
enum Day {
    Known(Date),
    /// Three numbers whose order is not known, and the mark between them.
    Ambiguous([Number; 3], u8),
}

/// A date, perhaps with a time of day and an offset.
#[derive(Clone, Copy, Debug)]
pub(crate) struct WrittenTime {
    day: Day,
    /// Since midnight.
    pub clock: Option<SignedDuration>,
    pub offset: Option<Offset>,
}

impl WrittenTime {
    pub(crate) fn parse(text: &[u8]) -> Option<Self> {
        let narrowed = to_half_width(str::from_utf8(text).ok()?);
        let mut rest = Scanner(narrowed.trim());
        rest.attempt(|rest| rest.named(&WEEKDAYS));
        rest.skip(&[',', '.', ' ']);
        if let Some(written) = rest.attempt(Scanner::unix_date) {
            return Some(written);
        }
        let is_packed = rest.0.bytes().take_while(u8::is_ascii_digit).count() == 8;
        let day = if is_packed { rest.packed_day()? } else { rest.day()? };
        if rest.0.is_empty() {
            // Eight digits alone are a number.
            return (!is_packed).then_some(Self { day, clock: None, offset: None });
        }
        // Web servers write `15/Jun/2024:12:00:00`, but `Jun 15 12:00:00` has no year.
        rest.skip(if text.contains(&b'/') { &[':'] } else { &[] });
        rest.skip(&[' ', ',', 'T', 't', '_', '-', '@']);
        rest.keyword("at");
        let (clock, offset) = rest.clock_and_offset()?;
        Some(Self { day, clock: Some(clock), offset })
    }

    /// The mark between its date's numbers, if their order is ambiguous.
    pub(crate) fn ambiguous_separator(&self) -> Option<u8> {
        if let Day::Ambiguous(_, mark) = self.day { Some(mark) } else { None }
    }

    /// `None` if there is no such date in that order.
    pub(crate) fn local(&self, order: DateOrder) -> Option<DateTime> {
        let day = match (self.day, order) {
            (Day::Known(day), _) => day,
            (Day::Ambiguous([day, month, year], _), DateOrder::DayFirst)
            | (Day::Ambiguous([month, day, year], _), DateOrder::MonthFirst)
            | (Day::Ambiguous([year, month, day], _), DateOrder::YearFirst) => {
                date(year, month.value, day)?
            }
        };
        day.to_datetime(Time::MIN).checked_add(self.clock.unwrap_or_default()).ok()
    }

    /// The local times that it may mean, in any date order. Dots before a year put the day first.
    pub(crate) fn meanings(&self) -> impl Iterator<Item = DateTime> {
        let is_dotted = matches!(self.day, Day::Ambiguous([.., year], b'.') if year.digits == 4)
            && self.local(DateOrder::DayFirst).is_some();
        let orders = if is_dotted { &DateOrder::ALL[..1] } else { &DateOrder::ALL[..] };
        orders.iter().filter_map(|&order| self.local(order))
    }
}

/// Whether the text is a date that exists in some date order.
pub(crate) fn is_date(text: &[u8]) -> bool {
    WrittenTime::parse(text).is_some_and(|written| written.meanings().next().is_some())
}

/// The time since midnight, in a time of day with no date.
pub(crate) fn clock(text: &[u8]) -> Option<SignedDuration> {
    Some(Scanner(to_half_width(str::from_utf8(text).ok()?).trim()).clock_and_offset()?.0)
}

pub(crate) fn is_clock(text: &[u8]) -> bool {
    clock(text).is_some()
}

/// `14:00`, whatever word follows it. `14.00` is left out, since it is also a number.
pub(crate) fn starts_with_clock(text: &[u8]) -> bool {
    let first = text.split(|&byte| byte == b' ' || byte.is_ascii_alphabetic()).next();
    first.is_some_and(|first| first.contains(&b':') && is_clock(first))
        && !text.windows(2).any(|pair| pair[0].is_ascii_alphabetic() && pair[1] == b':')
}

/// `AM` or `PM`.
pub(crate) fn is_am_pm(text: &[u8]) -> bool {
    AM_PM.iter().any(|(name, _)| text.eq_ignore_ascii_case(name.as_bytes()))
}

/// Whether a time ends with `AM` or `PM`.
pub(crate) fn has_am_pm(text: &[u8]) -> bool {
    [2, 4].iter().any(|length| is_am_pm(&text[text.len().saturating_sub(*length)..]))
}

/// Whether some of these are dates, and none shows whether it is before or after noon.
pub(crate) fn lack_am_pm<'t>(times: impl Iterator<Item = &'t [u8]>) -> bool {
    let mut times = times.filter_map(|text| Some((text, WrittenTime::parse(text)?))).peekable();
    times.peek().is_some()
        && times.all(|(text, time)| {
            let is_open = time.clock.is_none_or(|clock| (1..=12).contains(&clock.as_hours()));
            is_open && time.offset.is_none() && !has_am_pm(text)
        })
}

/// Whether two rows lie close together on either side of midnight, and so on consecutive days.
pub(crate) fn is_overnight(one: DateTime, next: DateTime) -> bool {
    one.date() != next.date() && next.duration_since(one).abs() <= SignedDuration::from_hours(6)
}

/// `oct` for `Okt` or `octobre`: the one month that a word names or abbreviates.
pub(crate) fn english_month(word: &str) -> Option<&'static str> {
    let word = Some(word.to_lowercase()).filter(|word| word.chars().count() >= 3)?;
    let mut months = MONTHS.iter().filter(|names| names.split(' ').any(|it| it.starts_with(&word)));
    let (Some(names), None) = (months.next(), months.next()) else { return None };
    Some(&names[..3])
}

/// A time of day without the date in [`DAY_ZERO`] before it.
pub(crate) fn without_day_zero(clock: &[u8]) -> &[u8] {
    match DAY_ZERO.iter().find_map(|day| clock.strip_prefix(day.as_bytes())) {
        Some([]) => b"0:00",
        Some([b' ' | b'T', rest @ ..]) => rest,
        _ => clock,
    }
}

/// A date with no time of day.
pub(crate) fn is_bare_date(text: &str) -> bool {
    WrittenTime::parse(text.as_bytes()).is_some_and(|written| written.clock.is_none())
}

/// The offset that `text` starts with: `+2`, `-04:00`, `+0530`.
pub(crate) fn leading_offset(text: &str) -> Option<Offset> {
    Scanner(text).offset()
}

fn date(year: Number, month: i32, day: Number) -> Option<Date> {
    let year = match year.digits {
        2 if year.value < PIVOT_YEAR => year.value + 2000,
        2 => year.value + 1900,
        4 => year.value,
        _ => return None,
    };
    let day = Some(day).filter(|day| day.digits <= 2)?.value;
    Date::new(year.try_into().ok()?, month.try_into().ok()?, day.try_into().ok()?).ok()
}

/// A cursor over the text that is still to be read.
#[derive(Clone, Copy)]
struct Scanner<'t>(&'t str);

impl<'t> Scanner<'t> {
    /// Takes nothing unless `read` succeeds.
    fn attempt<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut ahead = *self;
        let found = read(&mut ahead)?;
        *self = ahead;
        Some(found)
    }

    fn skip(&mut self, marks: &[char]) {
        self.0 = self.0.trim_start_matches(marks);
    }

    fn mark(&mut self, marks: &[char]) -> Option<char> {
        let mark = self.0.chars().next().filter(|mark| marks.contains(mark))?;
        self.0 = &self.0[mark.len_utf8()..];
        Some(mark)
    }

    fn run(&mut self, belongs: fn(&u8) -> bool) -> &'t str {
        let (run, rest) = self.0.split_at(self.0.bytes().take_while(belongs).count());
        self.0 = rest;
        run
    }

    fn number(&mut self) -> Option<Number> {
        let digits = self.run(u8::is_ascii_digit);
        Some(Number { value: digits.parse().ok()?, digits: digits.len() })
    }

    /// Minutes or seconds.
    fn sixtieths(&mut self) -> Option<i32> {
        self.number().filter(|it| it.digits == 2 && it.value < 60).map(|it| it.value)
    }

    /// Takes `word` in any case, and the spaces after it.
    fn keyword(&mut self, word: &str) -> bool {
        let is_next = self.0.get(..word.len()).is_some_and(|next| next.eq_ignore_ascii_case(word));
        if is_next {
            self.0 = self.0[word.len()..].trim_start();
        }
        is_next
    }

    /// The position, from 1, of the name that the next word is or abbreviates.
    fn named(&mut self, names: &[&str]) -> Option<i32> {
        let word = Some(self.run(u8::is_ascii_alphabetic)).filter(|word| word.len() >= 3)?;
        let fits =
            |name: &str| name.get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word));
        (1..).zip(names).find(|(_, name)| fits(name)).map(|(place, _)| place)
    }

    fn packed_day(&mut self) -> Option<Day> {
        let digits = self.number()?.value;
        let year = Number { value: digits / 10_000, digits: 4 };
        let day = Number { value: digits % 100, digits: 2 };
        date(year, digits / 100 % 100, day)
            .filter(|_| self.0.starts_with([' ', 'T']))
            .map(Day::Known)
    }

    fn day(&mut self) -> Option<Day> {
        const GAPS: &[char] = &[' ', '-', '/', '.', ','];
        let month_name = |rest: &mut Self| {
            rest.skip(GAPS);
            let month = rest.named(&MONTHS)?;
            rest.skip(GAPS);
            Some(month)
        };
        let ordinal = |rest: &mut Self| {
            let number = rest.number()?;
            ["st", "nd", "rd", "th"].iter().find(|suffix| rest.keyword(suffix));
            Some(number)
        };
        if let Some(month) = self.attempt(month_name) {
            let day = ordinal(self)?;
            self.skip(GAPS);
            return date(self.number()?, month, day).map(Day::Known);
        }
        let first = ordinal(self)?;
        if let Some(month) = self.attempt(month_name) {
            let last = self.number()?;
            let (year, day) = if first.digits == 4 { (first, last) } else { (last, first) };
            return date(year, month, day).map(Day::Known);
        }
        let mark = self.mark(&['/', '-', '.', ' '])?;
        self.skip(&[' ']);
        let second = self.number().filter(|second| second.digits <= 2)?;
        self.mark(&[mark])?;
        self.skip(&[' ']);
        let third = self.number()?;
        match first.digits {
            // Three short numbers between spaces may be anything.
            ..4 if mark == ' ' && third.digits != 4 => None,
            4 => date(first, second.value, third).map(Day::Known),
            _ => Some(Day::Ambiguous([first, second, third], mark as u8)),
        }
    }

    /// `Jun 15 12:00:00 UTC 2024`, as `date` and C's `ctime` write it.
    fn unix_date(&mut self) -> Option<WrittenTime> {
        let month = self.named(&MONTHS)?;
        self.skip(&[' ']);
        let day = self.number()?;
        let (middle, year) = self.0.trim_start().rsplit_once(' ')?;
        let (clock, offset) = Scanner(middle).clock_and_offset()?;
        let year = Number { value: year.parse().ok()?, digits: year.len() };
        Some(WrittenTime { day: Day::Known(date(year, month, day)?), clock: Some(clock), offset })
    }

    /// Reads to the end.
    fn clock_and_offset(&mut self) -> Option<(SignedDuration, Option<Offset>)> {
        let clock = self.clock()?;
        let is_utc = ["UTC", "GMT", "Z"].iter().any(|name| self.keyword(name));
        let offset = self.attempt(Self::offset);
        if offset.is_some() {
            // Go and JavaScript add the zone's name.
            self.0 = self.0.trim_start_matches(|c: char| c.is_alphabetic() || " ()".contains(c));
        }
        self.0.is_empty().then_some((clock, offset.or(is_utc.then_some(Offset::UTC))))
    }

    fn clock(&mut self) -> Option<SignedDuration> {
        let hour = self.number().filter(|hour| hour.digits <= 2)?.value;
        let (mut seconds, mut nanos) = (0, 0);
        let mark = self.mark(&[':', '.']);
        if let Some(mark) = mark {
            seconds = 60 * self.sixtieths()?;
            if self.mark(&[mark]).is_some() {
                seconds += self.sixtieths()?;
                if self.mark(&['.', ',']).is_some() {
                    nanos = format!("{:0<9.9}", self.run(u8::is_ascii_digit)).parse().ok()?;
                }
            }
        }
        self.0 = self.0.trim_start();
        // Davis weather stations write `1:30 p`.
        let initials = if self.0.len() == 1 { &[("a", 0), ("p", 12)][..] } else { &[] };
        let hour = match AM_PM.iter().chain(initials).find(|(name, _)| self.keyword(name)) {
            Some((_, start)) if hour <= 12 => hour % 12 + start,
            Some((_, 12)) if hour < 24 => hour,
            // Loggers end a day with 24:00.
            None if mark.is_some() && (hour < 24 || (hour, seconds, nanos) == (24, 0, 0)) => hour,
            _ => return None,
        };
        Some(SignedDuration::new((hour * 3600 + seconds).into(), nanos))
    }

    fn offset(&mut self) -> Option<Offset> {
        let sign = if self.mark(&['+', '-', '−'])? == '+' { 1 } else { -1 };
        self.skip(&[' ']);
        let (hours, minutes) = match self.number()? {
            Number { value, digits: 4 } => (value / 100, value % 100),
            Number { value, digits: 1 | 2 } if self.mark(&[':']).is_some() => {
                (value, self.sixtieths()?)
            }
            Number { value, digits: 1 | 2 } if !self.0.starts_with('.') => (value, 0),
            _ => return None,
        };
        Offset::from_seconds(sign * (hours * 3600 + minutes * 60)).ok()
    }
}
