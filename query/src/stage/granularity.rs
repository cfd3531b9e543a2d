//! The series of preferred numbers that `$bucketAuto` may round its boundaries to.

use bson::Bson;

use crate::error::Result;
use crate::value::{Argument, Number};

/// Each coarser series of a family takes every second number of the finer.
const R80: [u16; 80] = [
    100, 103, 106, 109, 112, 115, 118, 122, 125, 128, 132, 136, 140, 145, 150, 155, 160, 165, 170,
    175, 180, 185, 190, 195, 200, 206, 212, 218, 224, 230, 236, 243, 250, 258, 265, 272, 280, 290,
    300, 307, 315, 325, 335, 345, 355, 365, 375, 387, 400, 412, 425, 437, 450, 462, 475, 487, 500,
    515, 530, 545, 560, 575, 600, 615, 630, 650, 670, 690, 710, 730, 750, 775, 800, 825, 850, 875,
    900, 925, 950, 975,
];
const E24: [u16; 24] = [
    10, 11, 12, 13, 15, 16, 18, 20, 22, 24, 27, 30, 33, 36, 39, 43, 47, 51, 56, 62, 68, 75, 82, 91,
];
const NAMES: &str = "R5, R10, R20, R40, R80, 1-2-5, E6, E12, E24, E48, E96, E192 or POWERSOF2";

#[derive(Debug)]
pub(super) enum Granularity {
    /// One decade of the series, ascending.
    Decade(Vec<f64>),
    PowersOfTwo,
}

impl Granularity {
    pub fn parse(source: Argument<'_>) -> Result<Self> {
        let every = |series: &[u16], step| series.iter().step_by(step).map(|&n| n.into()).collect();
        let geometric = |steps: u8| {
            let nth = |n| (100.0 * 10f64.powf(f64::from(n) / f64::from(steps))).round();
            // The standard departs from its formula once.
            (0..steps).map(nth).map(|n| if n == 919.0 { 920.0 } else { n }).collect()
        };
        Ok(Self::Decade(match source.string(40261)? {
            "POWERSOF2" => return Ok(Self::PowersOfTwo),
            "1-2-5" => every(&[10, 20, 50], 1),
            "R5" => every(&[10, 16, 25, 40, 63], 1),
            "R10" => every(&R80, 8),
            "R20" => every(&R80, 4),
            // These two depart from the standard as MongoDB's do.
            "R40" => R80.iter().step_by(2).filter(|&&n| n != 335).map(|&n| n.into()).collect(),
            "R80" => every(&R80[1..], 2),
            "E6" => every(&E24, 4),
            "E12" => every(&E24, 2),
            "E24" => every(&E24, 1),
            "E48" => geometric(48),
            "E96" => geometric(96),
            "E192" => geometric(192),
            _ => return Err(source.malformed(40257, NAMES)),
        }))
    }

    pub fn check(value: &Bson) -> Result<()> {
        let code = match Number::of(value).map(Number::to_double) {
            None => 40258,
            Some(number) if number.is_nan() => 40259,
            Some(number) if number < 0.0 => 40260,
            Some(_) => return Ok(()),
        };
        bail!(code, "a granularity needs numbers from 0 up, not {value}")
    }

    /// The least number of the series that is greater than the value.
    pub fn above(&self, value: &Bson) -> Bson {
        self.round(value, |number, near| near.into_iter().find(|&next| next > number))
    }

    /// The greatest number of the series that is less than the value.
    pub fn below(&self, value: &Bson) -> Bson {
        self.round(value, |number, near| near.into_iter().rfind(|&next| next < number))
    }

    /// Zero and infinity stay as they are.
    fn round(&self, value: &Bson, choose: fn(f64, Vec<f64>) -> Option<f64>) -> Bson {
        let number = Number::of(value).map(Number::to_double).filter(|number| number.is_normal());
        let Some(rounded) = number.and_then(|number| choose(number, self.near(number))) else {
            return value.clone();
        };
        match self {
            Self::PowersOfTwo if (1.0..=f64::from(i32::MAX)).contains(&rounded) => {
                Bson::Int32(rounded as i32)
            }
            Self::PowersOfTwo if (1.0..i64::MAX as f64).contains(&rounded) => {
                Bson::Int64(rounded as i64)
            }
            _ => Bson::Double(rounded),
        }
    }

    /// The series on both sides of a positive number, ascending.
    fn near(&self, number: f64) -> Vec<f64> {
        let around = |exponent: f64| exponent as i32 - 2..=exponent as i32 + 2;
        match self {
            Self::PowersOfTwo => around(number.log2()).map(|power| 2f64.powi(power)).collect(),
            Self::Decade(series) => {
                let scales = around(number.log10() - series[0].log10()).map(|p| 10f64.powi(p));
                scales.flat_map(|scale| series.iter().map(move |n| n * scale)).collect()
            }
        }
    }
}
