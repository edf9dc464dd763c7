//! `[budget]`, and the amounts of money in it and in the pools.

use serde::de::Error;
use serde::{Deserialize, Deserializer};

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Budget {
    /// The most that the workers may cost in a calendar month, in the unit of the pools' prices.
    #[serde(deserialize_with = "some_amount")]
    pub monthly: Option<f64>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a number, such as 500 or 0.12")]
enum Typed {
    Number(f64),
    Text(String),
}

pub(crate) fn amount<'de, D: Deserializer<'de>>(input: D) -> Result<f64, D::Error> {
    let text = match Typed::deserialize(input)? {
        Typed::Number(number) => number.to_string(),
        Typed::Text(text) => text,
    };
    let amount = text.trim().parse().ok().filter(|amount| (0.0..1e15).contains(amount));
    let wrong =
        format_args!("{text:?} is not a number of 0 or more, such as 500 or 0.12, with no comma and no currency");
    amount.ok_or_else(|| D::Error::custom(wrong))
}

fn some_amount<'de, D: Deserializer<'de>>(input: D) -> Result<Option<f64>, D::Error> {
    amount(input).map(Some)
}

#[cfg(test)]
mod tests {
    use crate::{ClusterFile, Config};

    #[test]
    fn an_amount_is_a_number_or_the_text_of_one() {
        let read = |typed| ClusterFile::parse(&format!("budget.monthly = {typed}")).map(|it| it.config.budget.monthly);
        assert_eq!(["500", "500.0", "' 500 '"].map(|typed| read(typed).unwrap()), [Some(500.0); 3]);
        for typed in ["-1", "nan", "inf", "'1,500'", "'$5'", "true"] {
            assert!(read(typed).unwrap_err().to_string().contains("such as 500 or 0.12"), "{typed}");
        }
    }

    #[test]
    fn context_variables_set_the_budget_and_a_price() {
        let context = [
            ("ONEBURST_BUDGET_MONTHLY", "20"),
            ("ONEBURST_POOLS_GPU_PRICE", "0.5"),
            ("ONEBURST_POOLS_GPU_PARKED_PRICE", "0.1"),
        ];
        let config = Config::layered_with_text(context, "".as_ref(), None).unwrap();
        assert_eq!((config.budget.monthly, config.pool("gpu").unwrap().price), (Some(20.0), 0.5));
        assert_eq!((config.pools.len(), config.pool("gpu").unwrap().parked_price), (1, 0.1));
    }
}
