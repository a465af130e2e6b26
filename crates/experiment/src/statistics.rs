//! Summaries over rounds.

/// The median, or `None` of nothing.
pub fn median(values: &[f64]) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    Some((sorted.get(values.len() / 2)? + sorted[(values.len() - 1) / 2]) / 2.0)
}

/// The lowest and the highest, or `None` of nothing.
pub fn range(values: &[f64]) -> Option<[f64; 2]> {
    Some([values.iter().copied().reduce(f64::min)?, values.iter().copied().reduce(f64::max)?])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn medians_of_odd_even_and_empty_lists() {
        assert_eq!(
            (median(&[9.0, 1.0, 2.0]), median(&[4.0, 1.0, 2.0, 9.0]), median(&[])),
            (Some(2.0), Some(3.0), None)
        );
        assert_eq!(range(&[2.0, 9.0, 1.0]), Some([1.0, 9.0]));
    }
}
