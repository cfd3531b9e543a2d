//! Topic filters, and what a topic says of its message.
//!
//! The device is the levels that the filter's wildcards match. A bare number is named by the last level,
//! unless the device needs that.
//!
//! | Filter | Topic | Device of a number | Its field | Device of an object |
//! |---|---|---|---|---|
//! | `site/+/temp` | `site/a/temp` | `a` | `temp` | `a` |
//! | `site/+` | `site/a` | `a` | `value` | `a` |
//! | `site/#` | `site/a/temp` | `a` | `temp` | `a/temp` |

use std::borrow::Cow;

use super::packet::Publish;
use crate::decode::Envelope;
use crate::decode::scalar::bare_value;
use crate::source::settings::SourceSettings;

const VALUE_FIELD: &str = "value";

pub struct TopicFilter {
    levels: Vec<String>,
    /// The level that the user chose as the device, from 0.
    device_level: Option<usize>,
    /// Protobuf's bytes may pass for digits.
    has_bare_values: bool,
}

pub struct Names<'t> {
    pub device: Cow<'t, str>,
    /// `None` unless the message is a bare value.
    pub field: Option<&'t str>,
}

impl TopicFilter {
    pub fn of(settings: &SourceSettings) -> Self {
        // A shared subscription is written `$share/GROUP/FILTER`, or for EMQX `$queue/FILTER`.
        let prefix = match settings.topic.split('/').next() {
            Some("$share") => 2,
            Some("$queue") => 1,
            _ => 0,
        };
        Self {
            levels: settings.topic.split('/').skip(prefix).map(String::from).collect(),
            device_level: settings.device_level.map(|level| level.saturating_sub(1) as usize),
            has_bare_values: settings.proto.is_none(),
        }
    }

    /// The filter, without the prefix of a shared subscription.
    pub(super) fn unshared(&self) -> String {
        self.levels.join("/")
    }

    pub fn is_device_chosen(&self) -> bool {
        self.device_level.is_some()
    }

    /// Whether the topics can have the level that the user chose.
    pub(super) fn has_device_level(&self) -> bool {
        self.device_level.is_none_or(|at| self.level(at).is_some())
    }

    fn level(&self, at: usize) -> Option<&str> {
        self.levels.get(at).or(self.levels.last().filter(|last| *last == "#")).map(String::as_str)
    }

    pub fn matches(&self, topic: &str) -> bool {
        let fits =
            |(at, name)| self.level(at).is_some_and(|it| matches!(it, "+" | "#") || it == name);
        let required = self.levels.iter().filter(|level| *level != "#").count();
        topic.split('/').enumerate().all(fits) && topic.split('/').count() >= required
    }

    pub(super) fn envelope<'m>(
        &self,
        message: &'m Publish,
        names: &'m Names<'m>,
        millis: i64,
    ) -> Envelope<'m> {
        Envelope {
            topic: Some(&message.topic),
            key: Some(names.device.as_bytes()).filter(|key| !key.is_empty()),
            value_field: names.field,
            is_key_chosen: self.is_device_chosen(),
            millis: Some(millis),
            is_record: true,
            headers: Some(&message.headers),
            ..Envelope::default()
        }
    }

    pub fn names<'t>(&self, topic: &'t str, message: &[u8]) -> Names<'t> {
        let is_bare = self.has_bare_values && bare_value(message).is_some();
        let is_device = |at: usize| match self.device_level {
            Some(chosen) => at == chosen,
            None => matches!(self.level(at), Some("+" | "#")),
        };
        let (above, last) = topic.rsplit_once('/').unwrap_or(("", topic));
        let last_at = topic.bytes().filter(|&byte| byte == b'/').count();
        let names_field = is_bare && !last.is_empty() && (0..last_at).any(is_device);
        let levels = if names_field { above } else { topic }.split('/').enumerate();
        let mut levels = levels.filter(|(at, _)| is_device(*at)).map(|(_, name)| name);
        let device = match (levels.next(), levels.next()) {
            (None, _) if self.is_device_chosen() => "".into(),
            (None, _) => topic.into(),
            (Some(only), None) => only.into(),
            (Some(first), Some(second)) => {
                Vec::from_iter([first, second].into_iter().chain(levels)).join("/").into()
            }
        };
        Names { device, field: is_bare.then_some(if names_field { last } else { VALUE_FIELD }) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(topic: &str, device_level: Option<u32>) -> TopicFilter {
        TopicFilter::of(&SourceSettings { topic: topic.into(), device_level, ..Default::default() })
    }

    #[test]
    fn wildcards_name_the_device_and_the_last_level_names_a_number() {
        for (pattern, level, topic, message, device, field) in [
            ("site/+/temp", None, "site/a/temp", "21.5", "a", Some("temp")),
            ("site/+", None, "site/a", " +021.50\0", "a", Some("value")),
            ("site/#", None, "site/a/temp", "true", "a", Some("temp")),
            ("site/#", None, "site/a/temp", "{}", "a/temp", None),
            ("+/x/+/+", None, "é/x/b/t", "-1", "é/b", Some("t")),
            ("plant/boiler", None, "plant/boiler", "1", "plant/boiler", Some("value")),
            ("$share/g/site/+/up", None, "site/a/up", "on", "a", None),
            ("v3/+/devices/#", Some(4), "v3/farm/devices/soil/up", "{}", "soil", None),
            ("#", Some(2), "site/a", "1", "a", Some("value")),
            ("#", Some(3), "site/a", "{}", "", None),
        ] {
            let filter = filter(pattern, level);
            let names = filter.names(topic, message.as_bytes());
            assert_eq!((&*names.device, names.field), (device, field), "{pattern} {topic}");
            assert!(filter.matches(topic), "{pattern} {topic}");
        }
        assert!(filter("a/#", None).matches("a"));
        assert!(["a", "a/b/c", "b/b"].iter().all(|topic| !filter("a/+", None).matches(topic)));
    }
}
