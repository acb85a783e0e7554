//! What a release stored must open whole in every later one. Never edit a sample: add one.

use aliquot_usage::{BadLine, Limits};

const V1: &str = include_str!("samples/limits-v1");

#[test]
fn version_1_opens_whole() {
    assert_eq!(V1.parse::<Limits>().unwrap().to_string(), V1);
}

#[test]
fn unknown_keys_are_skipped() {
    assert_eq!(V1.replace("id=GPU-a", "later=1 id=GPU-a").parse(), V1.parse::<Limits>());
}

#[test]
fn a_damaged_file_is_never_read_as_having_no_limit() {
    for (text, line) in
        [("", 1), (&V1.replace("limits 1", "limits 2"), 1), (&V1[..V1.len() - 9], 5)]
    {
        assert_eq!(text.parse::<Limits>(), Err(BadLine(line)), "{text}");
    }
}
