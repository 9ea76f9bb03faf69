//! Values whose shape differs between versions. Each reads them all, without buffering.

use std::{fmt, ops::Deref};

use serde::{
    Deserialize, Deserializer,
    de::{Error, MapAccess, SeqAccess, Visitor, value::MapAccessDeserializer},
};

use crate::values;

/// A string, a list of strings (joined by commas), or null.
#[derive(Clone, Default)]
pub(crate) struct Text(pub(crate) String);

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl<'de> Visitor<'de> for Text {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("text")
    }

    fn visit_unit<E: Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Self, E> {
        Ok(Self(number.to_string()))
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        Ok(Self(text.to_owned()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Self, A::Error> {
        let Some(mut text) = list.next_element::<String>()? else { return Ok(self) };
        while let Some(next) = list.next_element::<String>()? {
            text.extend([",", &next]);
        }
        Ok(Self(text))
    }
}

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self::default())
    }
}

/// An integer, null, or `{"set": true, "number": 5}`. Negative and infinite ones count as unset.
#[derive(Clone, Copy, Default)]
pub(crate) struct Number(pub(crate) Option<u64>);

/// An exit code and a signal, from a wait status or from an object that spells them out.
#[derive(Clone, Copy, Default)]
pub(crate) struct Exit(pub(crate) (Option<i32>, Option<i32>));

/// What either of those can be.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Boxed {
    set: bool,
    infinite: bool,
    number: Number,
    return_code: Number,
    signal: Option<Signal>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Signal {
    #[serde(alias = "signal_id")]
    id: Number,
}

impl Boxed {
    fn number(&self) -> Option<u64> {
        self.number.0.filter(|_| self.set && !self.infinite)
    }
}

impl<'de> Visitor<'de> for Boxed {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number")
    }

    fn visit_unit<E: Error>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Self, E> {
        Ok(Self { set: true, number: Number(Some(number)), ..self })
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self, A::Error> {
        Self::deserialize(MapAccessDeserializer::new(map))
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Boxed::default()).map(|boxed| Self(boxed.number()))
    }
}

impl<'de> Deserialize<'de> for Exit {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let boxed = deserializer.deserialize_any(Boxed::default())?;
        let small = |number: Number| number.0.and_then(|number| u8::try_from(number).ok()).map(i32::from);
        let spelt_out = (small(boxed.return_code), boxed.signal.as_ref().and_then(|signal| small(signal.id)));
        Ok(Self(boxed.number().map_or(spelt_out, values::wait_status)))
    }
}
