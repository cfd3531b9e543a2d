//! Translates the functions of time, in the forms that summaries can answer.

use bson::{Bson, Document, doc};
use datafusion::logical_expr::Expr;

use super::expression::{Scope, constant};
use super::term::Term;
use crate::function::{BUCKET_ORIGIN, Unit};
use crate::value::{DAY, HOUR, Interval, MILLI, MINUTE, SECOND, Type, Value, Zone};

/// `$dateTrunc` counts its bins from the start of the year 2000.
const BIN_ORIGIN: i64 = 946_684_800 * SECOND;
/// A date's parts from the largest, each with the operator that gives it.
const PARTS: [(&str, &str); 7] = [
    ("year", "$year"),
    ("month", "$month"),
    ("day", "$dayOfMonth"),
    ("hour", "$hour"),
    ("minute", "$minute"),
    ("second", "$second"),
    ("millisecond", "$millisecond"),
];

/// An instant, and the zone on whose clock it is read.
struct Reading {
    instant: Term,
    zone: Zone,
}

impl Reading {
    /// The operand of a date operator, with any further options.
    fn operand(&self, options: Document) -> Option<Document> {
        let mut operand = doc! { "date": &self.instant.expr };
        operand.extend(options);
        if self.zone != Zone::default() {
            operand.insert("timezone", self.zone.pipeline_name()?);
        }
        Some(operand)
    }

    fn part(&self, operator: &str) -> Option<Term> {
        Term::of(doc! { operator: self.operand(doc! {})? }, Type::Double, &[&self.instant])
    }

    /// What the clock shows, to the first `count` of [`PARTS`].
    fn local(&self, count: usize, kind: Type) -> Option<Term> {
        let mut parts = Document::new();
        for (name, operator) in &PARTS[..count] {
            parts.insert(*name, self.part(operator)?.expr);
        }
        Term::of(doc! { "$dateFromParts": parts }, kind, &vec![&self.instant; count])
    }

    /// The instant at which the clock was last at the start of a unit.
    fn floor(&self, unit: Unit) -> Option<Term> {
        let options = match unit {
            Unit::Clock(step) => {
                return bin(&self.instant, step, -self.zone.steady_remainder(step)?);
            }
            Unit::Day => doc! { "unit": "day" },
            Unit::Week => doc! { "unit": "week", "startOfWeek": "monday" },
            Unit::Months(count) => doc! { "unit": "month", "binSize": count },
        };
        Term::of(doc! { "$dateTrunc": self.operand(options)? }, self.instant.kind, &[&self.instant])
    }

    /// What the clock showed then.
    fn local_floor(self, unit: Unit, kind: Type) -> Option<Term> {
        match unit {
            _ if self.zone == Zone::default() => Some(Term { kind, ..self.floor(unit)? }),
            Unit::Clock(HOUR) => self.local(4, kind),
            Unit::Clock(MINUTE) => self.local(5, kind),
            Unit::Clock(_) => None,
            Unit::Day => self.local(3, kind),
            _ => Self { instant: self.floor(unit)?, ..self }.local(3, kind),
        }
    }
}

impl Scope<'_> {
    pub(super) fn time_function(self, name: &str, arguments: &[Expr], kind: Type) -> Option<Term> {
        let constants = Vec::from_iter(arguments.iter().map(constant));
        let second = arguments.get(1);
        match (name, &constants[..]) {
            ("date_trunc", [Some(Value::Text(unit)), _]) if kind == Type::Timestamp => {
                self.reading(second?)?.local_floor(Unit::parse(unit).ok()?, kind)
            }
            ("date_trunc", [Some(Value::Text(unit)), _]) => {
                self.reading(second?)?.floor(Unit::parse(unit).ok()?)
            }
            ("date_trunc", [Some(Value::Text(unit)), _, Some(Value::Text(zone))]) => {
                let reading =
                    Reading { instant: self.term(second?)?, zone: Zone::parse(zone).ok()? };
                reading.floor(Unit::parse(unit).ok()?)
            }
            ("date_bin" | "time_bucket", [Some(Value::Interval(step)), _, rest @ ..]) => {
                (name == "time_bucket" || step.months == 0).then_some(())?;
                bucket(self.term(second?)?, *step, rest)
            }
            ("date_part" | "extract", [Some(Value::Text(field)), _]) => {
                self.part(&Unit::singular(field), second?)
            }
            ("timezone", [Some(Value::Text(zone)), _]) => {
                let zone = Zone::parse(zone).ok()?;
                self.convert(second?, zone, kind)
            }
            ("::date" | "::timestamp" | "::timestamptz", [_]) => {
                self.convert(&arguments[0], self.clock.zone.clone(), kind)
            }
            ("to_timestamp", [_]) => {
                // Seconds with a fraction could be finer than a millisecond.
                let seconds = self.term(&arguments[0]).filter(|it| is_whole(&it.expr))?;
                let millis = doc! { "$toLong": { "$multiply": [&seconds.expr, 1000] } };
                Term::of(doc! { "$toDate": millis }, kind, &[&seconds])
            }
            ("interval_length", [_]) => {
                let millis = self.term(&arguments[0])?;
                let micros =
                    Term::of(doc! { "$multiply": [&millis.expr, 1000] }, kind, &[&millis])?;
                Some(Term { bits: u64::BITS, ..micros })
            }
            ("+" | "-", [_, Some(Value::Interval(length))]) if kind.is_datetime() => {
                let has_even_days = kind == Type::Timestamp || self.clock.zone == Zone::default();
                let is_fixed = length.months == 0 && (length.days == 0 || has_even_days);
                let micros = if name == "+" { length.length() } else { length.negated().length() };
                shift(&self.term(&arguments[0])?, Some(micros).filter(|_| is_fixed)?)
            }
            ("-", [_, _]) if kind == Type::Interval => {
                let (later, earlier) = (self.term(&arguments[0])?, self.term(second?)?);
                later
                    .kind
                    .is_datetime()
                    .then(|| Term::call("$subtract", kind, &[&later, &earlier]))?
            }
            _ => None,
        }
    }

    /// A local time is read from the instant that it was made of, which is what summaries know.
    fn reading(self, expr: &Expr) -> Option<Reading> {
        if let Expr::ScalarFunction(call) = expr
            && let Some(instant) = call.args.last().and_then(|it| self.term(it))
            && instant.kind == Type::TimestampTz
        {
            match (call.name(), constant(&call.args[0])) {
                ("timezone", Some(Value::Text(zone))) => {
                    return Some(Reading { instant, zone: Zone::parse(&zone).ok()? });
                }
                ("::timestamp", _) => {
                    return Some(Reading { instant, zone: self.clock.zone.clone() });
                }
                _ => {}
            }
        }
        let instant = self.term(expr).filter(|it| it.kind.is_datetime())?;
        let is_zoned = instant.kind == Type::TimestampTz;
        Some(Reading {
            instant,
            zone: if is_zoned { self.clock.zone.clone() } else { Zone::default() },
        })
    }

    /// Between instants, local times and dates.
    fn convert(self, expr: &Expr, zone: Zone, kind: Type) -> Option<Term> {
        let term = self.term(expr).filter(|it| it.kind.is_datetime())?;
        match (term.kind, kind) {
            (_, Type::Date) => self.reading(expr)?.local_floor(Unit::Day, kind),
            _ if zone == Zone::default() => Some(Term { kind, ..term }),
            (Type::Date, Type::Timestamp) => Some(Term { kind, ..term }),
            (Type::TimestampTz, _) => Reading { instant: term, zone }.local(PARTS.len(), kind),
            // A pipeline takes a repeated hour for the earlier one.
            _ => None,
        }
    }

    fn part(self, field: &str, of: &Expr) -> Option<Term> {
        let plus = |part: Term, operator: &str, number: i32| {
            Term::of(doc! { operator: [&part.expr, number] }, Type::Double, &[&part])
        };
        if field == "epoch" {
            let time = self.term(of)?;
            let is_length = time.kind == Type::Interval;
            let millis =
                if is_length { time } else { Term::call("$toLong", Type::Double, &[&time])? };
            return plus(millis, "$divide", 1000);
        }
        let reading = self.reading(of)?;
        match field {
            "year" | "month" | "day" | "hour" | "minute" => {
                reading.part(PARTS.iter().find(|it| it.0 == field)?.1)
            }
            "doy" => reading.part("$dayOfYear"),
            "isodow" => reading.part("$isoDayOfWeek"),
            "week" => reading.part("$isoWeek"),
            "isoyear" => reading.part("$isoWeekYear"),
            "dow" => plus(reading.part("$dayOfWeek")?, "$subtract", 1),
            "quarter" => {
                Term::call("$ceil", Type::Double, &[&plus(reading.part("$month")?, "$divide", 3)?])
            }
            _ => None,
        }
    }
}

/// `rest` is the origin, the offset or the zone, if one is given.
fn bucket(instant: Term, step: Interval, rest: &[Option<Value>]) -> Option<Term> {
    let in_zone = |instant, zone, unit| Reading { instant, zone }.floor(unit);
    let calendar_unit = match step {
        Interval { months: count @ 1.., days: 0, micros: 0 } => Some(Unit::Months(count)),
        Interval { months: 0, days: 1, micros: 0 } => Some(Unit::Day),
        Interval { months: 0, days: 7, micros: 0 } => Some(Unit::Week),
        Interval { months: 0, .. } => None,
        _ => return None,
    };
    match (rest, calendar_unit) {
        ([], Some(unit)) => in_zone(instant, Zone::default(), unit),
        ([Some(Value::Text(zone))], Some(unit)) => in_zone(instant, Zone::parse(zone).ok()?, unit),
        _ if step.months != 0 || instant.kind == Type::Date => None,
        ([], _) => bin(&instant, step.length(), BUCKET_ORIGIN),
        ([Some(Value::Timestamp(origin) | Value::TimestampTz(origin))], _) => {
            bin(&instant, step.length(), *origin)
        }
        ([Some(Value::Interval(offset))], _) if offset.months == 0 => {
            bin(&instant, step.length(), BUCKET_ORIGIN.checked_add(offset.length())?)
        }
        _ => None,
    }
}

/// Rounds down to a whole number of steps from the origin.
fn bin(time: &Term, step: i64, origin: i64) -> Option<Term> {
    let units = [("day", DAY), ("hour", HOUR), ("minute", MINUTE), ("millisecond", MILLI)];
    let (unit, length) = units.into_iter().find(|unit| step > 0 && step % unit.1 == 0)?;
    let phase = origin.checked_sub(BIN_ORIGIN)?.rem_euclid(step);
    let moved = shift(time, -phase)?;
    let options = doc! { "date": &moved.expr, "unit": unit, "binSize": step / length };
    shift(&Term::of(doc! { "$dateTrunc": options }, time.kind, &[&moved])?, phase)
}

fn shift(time: &Term, micros: i64) -> Option<Term> {
    match (micros / MILLI, micros % MILLI) {
        (0, 0) => Some(time.clone()),
        (millis, 0) => Term::of(doc! { "$add": [&time.expr, millis] }, time.kind, &[time]),
        _ => None,
    }
}

/// Whether a number is whole by the way that it is made, as `floor(x / 300) * 300` is.
fn is_whole(expr: &Bson) -> bool {
    let Some((operator, operand)) = expr.as_document().and_then(|call| call.iter().next()) else {
        return false;
    };
    match (operator.as_str(), operand) {
        ("$floor" | "$ceil" | "$toLong" | "$toInt", _) => true,
        ("$literal", number) => number.as_f64().is_none_or(|it| it.fract() == 0.0),
        ("$add" | "$subtract" | "$multiply", Bson::Array(all)) => all.iter().all(is_whole),
        _ => false,
    }
}
