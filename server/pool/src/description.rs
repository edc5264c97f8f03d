//! A model as clients see it: its program's methods, under the names that model.toml adds.

use std::hash::{DefaultHasher, Hasher};
use std::sync::Arc;

use pteron_graph::{Axis, Program, ValueMeta};

use crate::model_toml::{ModelToml, refuse};
use crate::{Error, Quoted, Reason, Result, TextDescription};

#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    /// In the program's order.
    pub methods: Vec<Method>,
    /// Whether calls in one session see what earlier ones left.
    pub stateful: bool,
    /// A hash of those two, which is the same in every process of one build.
    pub fingerprint: u64,
    /// Set once it is loaded, if it generates text.
    pub text: Option<TextDescription>,
    /// Why a language model does not.
    pub text_problem: Option<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Method {
    pub name: String,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    pub delegates: Vec<String>,
}

/// One input or output of a method.
#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    /// Its name in the file, or else by position, such as `input_0`.
    pub name: String,
    pub alias: Option<String>,
    pub meta: ValueMeta,
    /// What each position on the last axis stands for, or nothing.
    pub labels: Arc<[String]>,
}

impl Port {
    /// The alias, if there is one.
    pub fn shown_name(&self) -> &str {
        self.alias.as_deref().unwrap_or(&self.name)
    }

    pub fn is_called(&self, name: &str) -> bool {
        self.name == name || self.alias.as_deref() == Some(name)
    }
}

impl Description {
    pub(crate) fn new(program: &dyn Program, settings: &ModelToml) -> Result<Self> {
        let methods = program.methods().iter().map(|meta| Method {
            name: meta.name.clone(),
            inputs: ports(&meta.inputs, |position| meta.input_name(position)),
            outputs: ports(&meta.outputs, |position| meta.output_name(position)),
            delegates: meta.delegates.clone(),
        });
        let mut description = Self {
            methods: methods.collect(),
            stateful: !program.state().is_empty(),
            fingerprint: 0,
            text: None,
            text_problem: None,
        };

        let ModelToml {
            inputs,
            outputs,
            labels,
            ..
        } = settings;
        if [inputs, outputs, labels]
            .iter()
            .any(|names| !names.is_empty())
        {
            let default = description.find(None).map_err(|_| {
                refuse("it describes the method forward, which this program doesn't have")
            })?;
            let method = &mut description.methods[default];
            add_aliases("inputs", &mut method.inputs, inputs.clone())?;
            add_aliases("outputs", &mut method.outputs, outputs.clone())?;
            add_labels(method.outputs.first_mut(), labels.clone())?;
        }

        let mut hasher = DefaultHasher::new();
        hasher.write(format!("{description:?}").as_bytes());
        description.fingerprint = hasher.finish();
        Ok(description)
    }

    /// The position of the named method. The default is `forward`, or else the only method.
    pub fn find(&self, name: Option<&str>) -> Result<usize> {
        let wanted = name.unwrap_or("forward");
        let found = self.methods.iter().position(|method| method.name == wanted);
        let only = (name.is_none() && self.methods.len() == 1).then_some(0);

        found.or(only).ok_or_else(|| {
            let names = self.methods.iter().map(|m| Quoted(&m.name).to_string());
            let names = names.collect::<Vec<_>>().join(", ");
            let message = format!("there is no method {}; choose from {names}", Quoted(wanted));
            Error::new(Reason::MethodNotFound, message)
        })
    }
}

fn ports(values: &[ValueMeta], name: impl Fn(usize) -> String) -> Vec<Port> {
    let port = |(position, meta): (usize, &ValueMeta)| Port {
        name: name(position),
        alias: None,
        meta: meta.clone(),
        labels: Arc::default(),
    };
    values.iter().enumerate().map(port).collect()
}

fn add_aliases(key: &str, ports: &mut [Port], aliases: Vec<String>) -> Result<()> {
    if aliases.len() > ports.len() {
        let (given, count) = (aliases.len(), ports.len());
        let problem = format!("{key} has {given} names, but the method has only {count}");
        return Err(refuse(&problem));
    }

    for (position, alias) in aliases.into_iter().enumerate() {
        if alias == ports[position].name {
            continue;
        }
        let problem = if alias.is_empty() || alias.contains(char::is_control) {
            "is empty or has a control character"
        } else if ports.iter().any(|port| port.is_called(&alias)) {
            "would name two of them"
        } else {
            ports[position].alias = Some(alias);
            continue;
        };
        return Err(refuse(&format!("{key}: {} {problem}", Quoted(&alias))));
    }
    Ok(())
}

fn add_labels(output: Option<&mut Port>, labels: Vec<String>) -> Result<()> {
    let given = labels.len();
    let found = match output {
        _ if given == 0 => return Ok(()),
        Some(Port {
            meta: ValueMeta::Tensor(tensor),
            labels: slot,
            ..
        }) => {
            if tensor.axes.last() == Some(&Axis::Fixed(given)) {
                *slot = labels.into();
                return Ok(());
            }
            tensor.to_string()
        }
        _ => "not a tensor".into(),
    };
    Err(refuse(&format!(
        "{given} labels need an output_0 whose last axis is {given}, but it is {found}"
    )))
}
