use super::*;

fn render(template: &str) -> Result<String> {
    let messages = chat(&[("user", " é \"<b>\"\n")]);
    shown(&*open(BYTES, Some(CONFIG), Some(template))?, messages)
}

/// Templates, and what Transformers makes of them.
#[test]
fn a_template_renders_as_in_transformers() {
    let cases: Vec<(String, String)> =
        serde_json::from_str(include_str!("templates.json")).unwrap();
    assert!(cases.len() > 10);
    for (template, expected) in cases {
        assert_eq!(render(&template), Ok(expected), "{template}");
    }
}

#[test]
fn a_template_can_tell_the_date() {
    let year: u32 = render("{{ strftime_now('%Y') }}").unwrap().parse().unwrap();
    assert!((2025..3000).contains(&year));
    assert_refused(
        render("{{ strftime_now('%Q') }}"),
        Error::InvalidPrompt,
        "unknown format",
    );
}

#[test]
fn a_templates_own_refusal_reaches_the_caller() {
    let refusal = render("\n{{ raise_exception('Roles must\nalternate') }}");
    assert_refused(
        refusal,
        Error::InvalidPrompt,
        "messages: Roles must alternate (line 2)",
    );
}

#[test]
fn a_templates_work_and_output_are_bounded() {
    let doubled = |seed: &str, twice: &str, end: &str| {
        let each = format!("{{% for _ in range(60) %}}{{% set n.x = {twice} %}}{{% endfor %}}");
        format!("{{% set n = namespace(x={seed}) %}}{each}{{{{ {end} }}}}")
    };
    for template in [
        "{% for _ in range(9999) %}{% for _ in range(9999) %}{% endfor %}{% endfor %}",
        "{{ 'x' * 99999999 }}",
        &doubled("'x'", "n.x ~ n.x", "1"),
        &doubled("1", "[n.x, n.x]", "n.x | tojson"),
    ] {
        assert_refused(
            render(template),
            Error::InvalidPrompt,
            "limit of 1000000 steps",
        );
    }
    let recursion = render("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}");
    assert_refused(recursion, Error::InvalidPrompt, "recursion");
    assert_refused(
        render("{{ 'x' * 300000 }}"),
        Error::PromptTooLong,
        "300000 bytes",
    );

    let nested = format!("{{{{ {}1{} }}}}", "(".repeat(5000), ")".repeat(5000));
    assert_refused(render(&nested), Error::Damaged, "chat_template.jinja");
    assert_refused(
        render("{% include 'tokenizer.json' %}"),
        Error::Damaged,
        "include",
    );
}
