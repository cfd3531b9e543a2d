//! The proleptic Gregorian calendar, over the whole range of BSON's dates. The conversions are
//! Howard Hinnant's, which count 400-year eras from a 1 March.

pub const SECOND: i64 = 1_000;
pub const MINUTE: i64 = 60 * SECOND;
pub const HOUR: i64 = 60 * MINUTE;
pub const DAY: i64 = 24 * HOUR;

const DAYS_IN_ERA: i64 = 146_097;
/// From 0000-03-01 to 1970-01-01.
const DAYS_TO_EPOCH: i64 = 719_468;

/// What a calendar and a wall clock show.
#[derive(Clone, Copy, Debug)]
pub struct Civil {
    pub year: i64,
    pub month: i64,
    pub day: i64,
    pub hour: i64,
    pub minute: i64,
    pub second: i64,
    pub millisecond: i64,
    /// Since 1970.
    days: i64,
}

/// Days since 1970. The day may lie outside its month.
pub fn days_to(year: i64, month: i64, day: i64) -> i64 {
    let year = year - i64::from(month <= 2);
    let (era, year) = (year.div_euclid(400), year.rem_euclid(400));
    let day = (153 * ((month + 9) % 12) + 2) / 5 + day - 1;
    era * DAYS_IN_ERA + year * 365 + year / 4 - year / 100 + day - DAYS_TO_EPOCH
}

/// Days since 1970 of an ISO 8601 week date. The week and day may lie outside their year and week.
pub fn days_to_iso(year: i64, week: i64, day: i64) -> i64 {
    let in_first_week = days_to(year, 1, 4);
    in_first_week - iso_day_of_week(in_first_week) + (week - 1) * 7 + day
}

pub fn days_in_month(year: i64, month: i64) -> i64 {
    match month {
        2 => 28 + i64::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)),
        4 | 6 | 9 | 11 => 30,
        _ => 31,
    }
}

fn iso_day_of_week(days: i64) -> i64 {
    (days + 3).rem_euclid(7) + 1
}

impl Civil {
    pub fn of(local: i64) -> Self {
        let (days, time) = (local.div_euclid(DAY), local.rem_euclid(DAY));
        let shifted = days + DAYS_TO_EPOCH;
        let (era, day) = (shifted.div_euclid(DAYS_IN_ERA), shifted.rem_euclid(DAYS_IN_ERA));
        let year = (day - day / 1_460 + day / 36_524 - day / 146_096) / 365;
        let day = day - (year * 365 + year / 4 - year / 100);
        let from_march = (5 * day + 2) / 153;
        let month = (from_march + 2) % 12 + 1;
        Self {
            year: era * 400 + year + i64::from(month <= 2),
            month,
            day: day - (153 * from_march + 2) / 5 + 1,
            hour: time / HOUR,
            minute: time % HOUR / MINUTE,
            second: time % MINUTE / SECOND,
            millisecond: time % SECOND,
            days,
        }
    }

    /// Since the start of the year 0.
    pub fn months(&self) -> i64 {
        self.year * 12 + self.month - 1
    }

    pub fn day_of_year(&self) -> i64 {
        self.days - days_to(self.year, 1, 0)
    }

    /// Sunday is 1.
    pub fn day_of_week(&self) -> i64 {
        self.iso_day_of_week() % 7 + 1
    }

    /// Week 1 starts on the year's first Sunday.
    pub fn week(&self) -> i64 {
        (self.day_of_year() + 7 - self.day_of_week()) / 7
    }

    /// Monday is 1.
    pub fn iso_day_of_week(&self) -> i64 {
        iso_day_of_week(self.days)
    }

    pub fn iso_week(&self) -> i64 {
        (self.thursday().day_of_year() + 6) / 7
    }

    pub fn iso_week_year(&self) -> i64 {
        self.thursday().year
    }

    /// An ISO week belongs to the year of its Thursday.
    fn thursday(&self) -> Self {
        Self::of((self.days + 4 - self.iso_day_of_week()).saturating_mul(DAY))
    }
}
