//! The user's prices, from TOML.

use std::collections::BTreeMap;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::Class;
use crate::Mistake;

const NAT_GATEWAY: &str = "nat-gateway";
const PRICED: [&str; 7] =
    ["same-node", "same-zone", "cross-zone", "cross-region", "internet-out", "internet-in", NAT_GATEWAY];
const UNITS: [(&str, f64); 4] =
    [("GiB", 1_073_741_824.0), ("GB", 1e9), ("TiB", 1_099_511_627_776.0), ("TB", 1e12)];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Prices {
    pub currency: Option<String>,
    /// Its place in [`UNITS`].
    unit: usize,
    by_name: BTreeMap<&'static str, f64>,
}

impl Prices {
    pub fn read(text: &str) -> Result<Self, Mistake> {
        let line_at = |offset: usize| 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();
        let table = DeTable::parse(text).map_err(|error| {
            let line = line_at(error.span().unwrap_or_default().start);
            Mistake::new(line, format!("{}; the form is cross-zone = 0.02", error.message()))
        })?;
        let entries = table.get_ref().iter().flat_map(|(key, value)| match value.get_ref().as_table() {
            Some(inner) if key.get_ref() == "prices" => inner.iter().collect(),
            _ => vec![(key, value)],
        });
        let mut prices = Self::default();
        for (key, value) in entries {
            let name = key.get_ref().to_ascii_lowercase().replace('_', "-");
            prices.set(&name, value).map_err(|problem| Mistake::new(line_at(key.span().start), problem))?;
        }
        Ok(prices)
    }

    fn set(&mut self, name: &str, value: &Spanned<DeValue<'_>>) -> Result<(), String> {
        let text = value.get_ref().as_str().map(str::trim);
        if name == "currency" {
            self.currency = Some(text.ok_or("currency takes text, such as \"EUR\"")?.to_owned());
        } else if name == "unit" {
            let unit =
                UNITS.iter().position(|(unit, _)| text.is_some_and(|text| unit.eq_ignore_ascii_case(text)));
            self.unit = unit.ok_or("unit is one of \"GiB\", \"GB\", \"TiB\" and \"TB\"")?;
        } else {
            let unknown =
                || format!("{name:?} has no meaning here; use currency, unit, {}", PRICED.join(", "));
            let name = PRICED.into_iter().find(|known| *known == name).ok_or_else(unknown)?;
            let number = match value.get_ref() {
                DeValue::Float(number) => Some(number.as_str()),
                DeValue::Integer(number) if number.radix() == 10 => Some(number.as_str()),
                _ => text,
            };
            let price = number.and_then(|it| it.parse().ok()).filter(|price| (0.0..1e12).contains(price));
            let price = price
                .ok_or_else(|| format!("{name} takes a price such as 0.02, with a point and no sign"))?;
            if self.by_name.insert(name, price).is_some() {
                return Err(format!("{name} has two prices; keep one"));
            }
        }
        Ok(())
    }

    pub fn unit(&self) -> &'static str {
        UNITS[self.unit].0
    }

    pub fn is_empty(&self) -> bool {
        self.by_name.is_empty()
    }

    pub(super) fn has_nat_gateway(&self) -> bool {
        self.by_name.contains_key(NAT_GATEWAY)
    }

    pub(super) fn of(&self, class: Class, bytes: u64) -> Option<f64> {
        let price = |name: &str| self.by_name.get(name).copied();
        let with_gateway = |beyond: Class| Some(price(NAT_GATEWAY)? + price(beyond.name()).unwrap_or(0.0));
        let price = match class {
            Class::NatGatewayOut => with_gateway(Class::InternetOut),
            Class::NatGatewayIn => with_gateway(Class::InternetIn),
            _ => price(class.name()),
        }?;
        // Enough places for a kilobyte, and none of a binary fraction's noise.
        Some((price * bytes as f64 / UNITS[self.unit].1 * 1e12).round() / 1e12)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prices_are_read_as_people_write_them() {
        let plain = Prices::read("unit = 'GB'\ncross-zone = 2.0").unwrap();
        assert_eq!(Prices::read("unit = 'gb'\n[prices]\nCross_Zone = '2'").unwrap(), plain);
        assert_eq!(plain.of(Class::CrossZone, 500_000_000), Some(1.0));
    }

    #[test]
    fn a_mistake_has_its_line() {
        for (second_line, cure) in [
            ("cross-zone = 0,02", "the form is"),
            ("cross-zone = '$0.02'", "no sign"),
            ("cross-zone = -1", "no sign"),
            ("cross-zone = nan", "no sign"),
            ("cross-az = 1", "cross-zone"),
            ("same_zone = 1", "two prices"),
            ("unit = 'MB'", "GiB"),
        ] {
            let mistake = Prices::read(&format!("same-zone = 0\n{second_line}")).unwrap_err();
            assert!(mistake.line == 2 && mistake.problem.contains(cure), "{mistake}");
        }
    }
}
