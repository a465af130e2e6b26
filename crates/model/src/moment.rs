//! A time of day, as documents hold it and as people type it.

use std::borrow::Cow;

use jiff::civil::{DateTime, Time};
use jiff::fmt::temporal::Pieces;
use jiff::tz::{Offset, TimeZone};
use jiff::{Timestamp, ZonedDateTime};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::ParseError;
use crate::units::parse_duration;

pub const SECOND_NS: u64 = 1_000_000_000;

/// It is written as in RFC 3339, with the offset of the reader's time zone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Moment {
    /// Since 1970.
    pub ns: u64,
    pub offset_s: i32,
}

fn timestamp(ns: u64) -> Timestamp {
    Timestamp::from_nanosecond(ns.into()).unwrap_or(Timestamp::MAX)
}

/// What is before 1970 or after 2262 counts as that.
fn nanoseconds(time: Timestamp) -> u64 {
    time.as_nanosecond().clamp(0, i64::MAX.into()) as u64
}

impl Moment {
    pub fn utc(ns: u64) -> Self {
        Self { ns, offset_s: 0 }
    }

    /// The same moment, as that zone's clocks showed it.
    pub fn move_to(&mut self, zone: &TimeZone) {
        self.offset_s = zone.to_offset(timestamp(self.ns)).seconds();
    }

    pub fn plus(self, ns: u64) -> Self {
        Self {
            ns: self.ns.saturating_add(ns),
            ..self
        }
    }

    fn offset(self) -> Offset {
        Offset::from_seconds(self.offset_s).unwrap_or(Offset::UTC)
    }

    /// With the directives of strftime.
    pub fn show(self, format: &str) -> String {
        let zoned = timestamp(self.ns).to_zoned_datetime(TimeZone::fixed(self.offset()));
        zoned.strftime(format).to_string()
    }
}

impl Serialize for Moment {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_str(&timestamp(self.ns).display_with_offset(self.offset()))
    }
}

impl<'a> Deserialize<'a> for Moment {
    fn deserialize<D: Deserializer<'a>>(from: D) -> Result<Self, D::Error> {
        let text = String::deserialize(from)?;
        let offset = Pieces::parse(&text)
            .map_err(Error::custom)?
            .to_numeric_offset();
        Ok(Self {
            ns: nanoseconds(text.parse().map_err(Error::custom)?),
            offset_s: offset.map_or(0, Offset::seconds),
        })
    }
}

impl JsonSchema for Moment {
    fn schema_name() -> Cow<'static, str> {
        "Moment".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        schemars::json_schema!({"type": "string", "format": "date-time"})
    }
}

/// A time that a user typed. Most need the present and a time zone to mean a moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TypedTime {
    Ago { ns: u64 },
    OfDay(Time),
    Local(DateTime),
    Exact(Timestamp),
}

impl std::str::FromStr for TypedTime {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let text = text.trim().to_uppercase();
        let ago = text.strip_suffix("AGO").unwrap_or(&text);
        if text == "NOW" {
            return Ok(Self::Ago { ns: 0 });
        }
        if let Ok(duration) = parse_duration(ago) {
            let ns = duration.as_nanos() as u64;
            return Ok(Self::Ago { ns });
        }
        let of_day = ["%H:%M", "%H:%M:%S%.f"].map(|format| Time::strptime(format, &text));
        if let Some(time) = of_day.into_iter().flatten().next() {
            return Ok(Self::OfDay(time));
        }
        if let Ok(exact) = text.parse() {
            return Ok(Self::Exact(exact));
        }
        text.parse().map(Self::Local).map_err(|_| {
            ParseError("write how long ago, as in 2h, or 03:00, or '2026-12-30 03:00'".into())
        })
    }
}

impl TypedTime {
    fn resolve(self, now: &ZonedDateTime) -> Result<ZonedDateTime, jiff::Error> {
        let zone = now.time_zone().clone();
        match self {
            Self::Ago { ns } => now.checked_sub(std::time::Duration::from_nanos(ns)),
            Self::OfDay(time) => now.date().to_datetime(time).to_zoned_datetime(zone),
            Self::Local(time) => time.to_zoned_datetime(zone),
            Self::Exact(time) => Ok(time.to_zoned_datetime(zone)),
        }
    }

    /// In nanoseconds since 1970. A time of day is the last that has passed.
    pub fn before(self, now: &ZonedDateTime) -> Result<u64, jiff::Error> {
        let mut time = self.resolve(now)?;
        if matches!(self, Self::OfDay(_)) && time > *now {
            time = self.resolve(&now.yesterday()?)?;
        }
        Ok(nanoseconds(time.timestamp()))
    }

    /// The same, but a time of day is the first that follows `start_ns`.
    pub fn after(self, start_ns: u64, now: &ZonedDateTime) -> Result<u64, jiff::Error> {
        if !matches!(self, Self::OfDay(_)) {
            return self.before(now);
        }
        let start = timestamp(start_ns).to_zoned_datetime(now.time_zone().clone());
        let mut time = self.resolve(&start)?;
        if time <= start {
            time = self.resolve(&start.tomorrow()?)?;
        }
        Ok(nanoseconds(time.timestamp()))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// The morning on which Central Europe's clocks went forward at 02:00.
    fn now() -> ZonedDateTime {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        "2026-03-29T07:00:00Z"
            .parse::<Timestamp>()
            .unwrap()
            .to_zoned_datetime(zone)
    }

    fn show(ns: u64) -> String {
        let mut moment = Moment::utc(ns);
        moment.move_to(now().time_zone());
        moment.show("%d %H:%M:%S %:z")
    }

    #[test]
    fn a_typed_time_is_in_the_users_zone_and_has_passed() {
        for (typed, meant) in [
            ("2h", "29 07:00:00 +02:00"),
            (" 8H ago", "29 00:00:00 +01:00"),
            ("now", "29 09:00:00 +02:00"),
            ("3:00", "29 03:00:00 +02:00"),
            ("23:15:07", "28 23:15:07 +01:00"),
            ("2026-03-27", "27 00:00:00 +01:00"),
            ("2026-03-27 03:00", "27 03:00:00 +01:00"),
            ("2026-03-27t03:00:00z", "27 04:00:00 +01:00"),
        ] {
            let time: TypedTime = typed.parse().unwrap();
            assert_eq!(show(time.before(&now()).unwrap()), meant, "{typed}");
        }
        for typed in ["", "3", "0300", "25:00", "yesterday", "03/04/2026"] {
            assert!(typed.parse::<TypedTime>().is_err(), "{typed}");
        }
    }

    #[test]
    fn an_end_follows_its_start_also_past_midnight() {
        let [start, end] = ["23:50", "00:10"].map(|text| text.parse::<TypedTime>().unwrap());
        let start_ns = start.before(&now()).unwrap();
        assert_eq!(
            end.after(start_ns, &now()).unwrap() - start_ns,
            1200 * SECOND_NS
        );
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_moment_survives_json(ns in 0..i64::MAX as u64, minutes in -840..840) {
            let moment = Moment { ns, offset_s: 60 * minutes };
            let json = serde_json::to_string(&moment).unwrap();
            prop_assert_eq!(serde_json::from_str::<Moment>(&json).unwrap(), moment);
        }

        #[test]
        fn what_parses_and_has_no_date_has_passed(text in "[0-9]{0,2}[:hm ]?[0-9]{0,2}[:.]?[0-9]{0,2}") {
            if let Ok(time @ (TypedTime::Ago { .. } | TypedTime::OfDay(_))) = text.parse() {
                prop_assert!(time.before(&now()).unwrap() <= nanoseconds(now().timestamp()));
            }
        }
    }
}
