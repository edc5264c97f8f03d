#[test]
fn the_manual_lists_exactly_the_operators_that_run() {
    let manual = include_str!("../../../../docs/programs.md");
    let (_, list) = manual.split_once("\n## Operators\n").unwrap();

    let namespaces = list.split("\n### ").skip(1).map(str::split_whitespace);
    let listed = namespaces.flat_map(|mut words| {
        let namespace = words.next().unwrap();
        (words.filter(|&word| word != "```")).map(move |name| format!("{namespace}::{name}"))
    });
    assert_eq!(listed.collect::<Vec<_>>(), pteron_pte::operators());
}
