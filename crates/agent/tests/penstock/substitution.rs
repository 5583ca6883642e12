//! `${...}` in values, and configuration filters.

use rstest::rstest;

use crate::support::*;

const FILTERS: &str = "\
a.configfilters = vars vault broken
a.configfilters.vars.type = env
a.configfilters.vault.type = external
a.configfilters.vault.command = echo from
a.configfilters.broken.type = EXTERNAL
a.configfilters.broken.command = false hunter2
";

fn check(value: &str, flags: &str) -> Outcome {
    let site = Site::new(&format!("{FILTERS}a.channels.c.dataDirs = {value}"));
    site.run_after("export DIR=east 'ODD=${x}' KEY=DIR", &format!("check -f a.conf {flags}"))
}

#[rstest]
#[case("${env:DIR}/d", "", "east/d")]
#[case("${env:${env:KEY}}", "", "east")]
#[case("${env:UNSET:-${env:DIR}}", "", "east")]
#[case("${env:ODD}", "", "${x}")]
#[case("$${env:DIR}", "", "${env:DIR}")]
#[case("${sys:site}", "-Dsite=west", "west")]
#[case("${date:'on'-}", "", "on-")]
#[case("${base}/${a.zone}\nbase = ${env:DIR}\na.zone = z", "", "east/z")]
#[case("${a.channels.c.checkpointDir}2", "", "checkpoint2")]
#[case(
    "${DIR}",
    "-DpropertiesImplementation=org.apache.flume.node.EnvVarResolverProperties",
    "east"
)]
#[case("${vars['DIR']}${vars[\"DIR\"]}${vars[DIR]}", "", "easteasteast")]
fn a_reference_is_filled_in(#[case] value: &str, #[case] flags: &str, #[case] expected: &str) {
    let out = check(value, flags).out;
    assert_has(&out, &[&format!("(in {expected})"), "errors: 0, warnings: 0, notes: 0"]);
}

#[test]
fn a_program_answers_with_its_first_line() {
    assert_has(&check("${vault['KEY']}", "").out, &["(in from KEY)", "errors: 0"]);
}

#[rstest]
#[case("${env:UNSET}", "error: ", "`UNSET` is not set")]
#[case("${one}\none = ${two}\ntwo = ${one}", "error: ", "go round in a circle")]
#[case("${broken['KEY']}", "error: ", "filter broken has no answer for `KEY`")]
#[case("${java:version}", "error: ", "runs no Java")]
#[case("${DIR}", "warning: ", "write `${env:DIR}`")]
fn one_that_cannot_be_is_named(#[case] value: &str, #[case] level: &str, #[case] problem: &str) {
    let out = check(value, "").out;
    assert_has(&out, &[level, "a.conf:", problem]);
    assert!(!out.contains("hunter2"));
}
