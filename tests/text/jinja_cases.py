"""Expressions and templates whose result, or failure, must be Jinja's."""

VARIABLES = {
    "s": "  Héllo, wörld 你好😀\u3000\n",
    "odd": "a'b\"c\\d\n\r\t\0\x1f\x7f\x85\xa0\xad\u2028\ue000é😀\U000e0001<&>",
    "n": 7,
    "nothing": None,
    "l": [3, 1, 2, 1],
    "words": ["b", "A", "a", "C"],
    "d": {"z": 1, "a": [1.5, None, True], "items": {"type": "x"}, "é": {}, "": []},
    "people": [
        {"name": "Bo", "age": 30, "pet": {"kind": "cat"}},
        {"name": "al", "age": 0},
        {"name": "Cy", "age": 30},
    ],
    "reals": [
        0.0,
        -0.0,
        1.0,
        0.1,
        1e-4,
        1e-5,
        1e15,
        1e16,
        123456789.125,
        1 / 3,
        5e-324,
        1.7976931348623157e308,
    ],
    "wholes": [2**63 - 1, -(2**63), 2**64 - 1, 9007199254740993],
}

# Separated by semicolons or lines. Those after "!" must fail.
EXPRESSIONS = r"""
1; 1.50; 1e3; 2E-7; true; False; none; None; 'a' "b" 'c'; '}}'; "%}"; {'a': {'b': 1}}; 1, 2; (1,); (); [1, 2,]
'\n\t\\\'\"\x41\u00e9\U0001F600\101\0\q'; odd; [odd]; ["it's"]; ['"']; d; reals; wholes; [missing]; missing
1 + 2 * 3; (1 + 2) * 3; 2 ** 3 ** 2; -2 ** 2; 2 ** -1; 7 / 2; 6 / 3; 1 - 2 - 3; - - n; +true; true + true
7 // 2; -7 // 2; 7 // -2; -7 % 3; 7 % -3; 7.5 // 2; -7.5 % 2; 6.0 % -3; 1 // 0.1; 0.1 + 0.2; 1e308 * n
!1 / 0; !1 // 0; !1 % 0.0; !0 ** -1; !-s; !1 + 'a'; !'a' + nothing; !missing + 1; !'a' + missing; !l + (1,)
'a' ~ 1 ~ nothing ~ missing ~ l; 1 ~ 2 * 3; !1 + 2 ~ 3; 'ab' * 3; 2 * l; 'a' * -1; l + l; (1,) + (2,)
1 == 1.0; true == 1; 'a' != 'b'; l == [3, 1, 2, 1]; (1,) == [1]; {'a': 1, 'b': 2} == {'b': 2, 'a': 1}
missing == absent; missing == none; 1 < 2 < 3; 3 > 2 > 2; 1 <= 1 >= 1; 'é' > 'z'; 'a' < 'ab'; [1, 2] < [1, 3]
!1 < 'a'; !missing > 0; !nothing < 1; wholes[3] == 9007199254740992; wholes[2] > 0
'wö' in s; '' in ''; 'z' in d; 1 in d; 2 in l; 5 not in l; 1 in missing; not 1 in l; !1 in s; !1 in n; !l in d
0 or 'x'; 'a' and 0; '' or [] or nothing; not ''; not not l; 1 or 1 / 0; 0 and missing.x; not 1 == 2 and 3
1 if n else 2; 1 if not n; 1 if 0 else 2 if 0 else 3
'a' | upper if 0 else 'b' | upper; l | length - 1; -n | abs
d.z; d['a'][0]; d.a.0; people.0.name; d.nope; d['items'].type; d.items is callable; d.é; nothing.x; n.x; l.x
l[-1]; l[9]; l[-9]; l['a']; l[true]; s[3]; s[-3]; s[99]; d[1]; d[l]; {1: 'a'}[1.0]; !missing.x; !d.nope[0]
l[1:]; l[:-1]; l[::-1]; l[::2]; l[3:0:-2]; l[-99:99]; l[99:]; l[-99::-1]; l[:]; l[none:2]; l[::-1][1:][::2]
s[2:7]; s[::-1]; s[-5:]; s[1::3]; s[5:2]
''[::-1]; (1, 2)[1:]; l[::wholes[0]]; l[::wholes[1]]; !l[::0]; !n[1:]
s.strip(); s.lstrip(); s.rstrip()
s.strip(' H\n\u3000😀'); '\x1c\x85a\u180e'.strip(); s.strip(''); !s.strip(1)
s.split(); s.split('l'); s.split(', ', 1); s.split(none, 1); s.rsplit(none, 1); s.rsplit('l', 1); ''.split()
''.split(','); 'aaa'.split('aa'); 'aaa'.rsplit('aa'); s.split(maxsplit=0); ',a,'.split(','); !s.split('')
odd.splitlines(); 'a\r\n\nb\r'.splitlines(true); ''.splitlines(); '-'.join(words); ''.join([]); ','.join('ab')
s.startswith('  H'); s.endswith(('x', '\n')); s.startswith('')
''.endswith('a'); !s.startswith(1); !s.endswith()
s.upper(); s.lower(); s.title(); 'éA b'.capitalize(); 'straße ﬁn'.upper(); 'ßa ǆa'.title(); 'İ ΟΔΟΣ Σ'.lower()
s.replace('l', 'LL'); s.replace('l', '', 2); 'aé'.replace('', '-'); ''.replace('', 'x'); 'aa'.replace('a', '')
s.find('w'); s.find('?'); s.rfind('l'); s.rfind(''); s.count('l'); 'aaa'.count('aa'); s.count('')
'ab'.removeprefix('a'); 'ab'.removesuffix('a'); 'ab'.removesuffix('b'); l.count(1); l.index(2); !l.index(9)
'{} {{}} {}'.format(1, 'é'); '{1}{0}{k}'.format(1, l, k=2); !'{}'.format(); !'{'.format(); !'}'.format()
'%s=%r %d%%' % ('a', 'b', 3); '%s' % l; '<%s>' | format(n); !'%s %s' % 1; !'%s' % (1, 2)
d.get('z'); d.get('y'); d.get('y', 2); d.keys() | list
d.values() | list; d.items() | list; !l.append(1); !n()
s | trim; n | trim; nothing | trim; missing | trim; 'xax' | trim('x'); s | length; d | count; missing | length
!n | length; !nothing | length; l | string; missing | string; "o'neil mc-do (ab" | title; s | capitalize
s | replace('l', 1); n | replace(7, 8); s | upper | lower; !s | replace('a'); !s | trim(1, 2); !s | trim(x=1)
missing | default('x'); nothing | default('x'); '' | d('x', true); missing | default; 0 | d(1, boolean=true)
d | tojson; odd | tojson; odd | tojson(ensure_ascii=true); reals | tojson; wholes | tojson; nothing | tojson
d | tojson(indent=2); d | tojson(indent=0); l | tojson(indent='\t'); d | tojson(separators=(',', ':'))
d | tojson(sort_keys=true); {1: 2, none: (3,), false: 1.5} | tojson; !missing | tojson; !namespace() | tojson
odd | e; odd | escape | e; '<' + '<' | safe + '<'; '<' ~ '<' | safe ~ '<'; '<' | safe | string + '<'
'a\nb\n\nc\n' | indent; 'a\r\n\nb' | indent(2, true)
'a\n\nb' | indent('> ', blank=true); '' | indent(first=true)
'42' | int; ' -4.9 ' | int; 'x' | int; 'x' | int(5); 3.9 | int; nothing | int; true | int; !missing | int
'1.5' | float; n | float; 'x' | float; '1e2' | int; -1.5 | abs; true | abs; !s | abs
l | first; l | last; [] | first; s | last; d | first; d | last; missing | first; s | list; d | list; !n | list
l | reverse | list; s | reverse; l | join
l | join(', '); people | join('/', attribute='name'); missing | join
d | items | list; missing | items | list; !l | items | list; {'b': 1, 'A': 2, 'C': 0} | dictsort
{'b': 1, 'C': 2} | dictsort(true); {'b': 1, 'c': 0} | dictsort(by='value', reverse=true); !l | dictsort
l | sort; words | sort; words | sort(true); words | sort(case_sensitive=true); ![1, 'a'] | sort; [] | sort
people | sort(attribute='age', reverse=true); l | unique | list; words | unique | list; l | sum; l | max
people | sum('age', 1); words | min; people | max(attribute='age'); [] | max; [[1], [2]] | sum(start=[])
words | map('upper') | list; words | map('replace', 'a', 'x') | join; people | map(attribute='name') | list
people | map(attribute='pet.kind', default='-') | list; [l, l] | map(attribute='0') | list; !l | map | list
l | select('odd') | list; l | reject('>', 1) | list; [0, 1, ''] | select | list; nothing | select | list
people | selectattr('age') | list; people | selectattr('pet', 'defined') | list; 1 if [] | select else 2
people | rejectattr('name', 'in', ['Bo', 'Cy']) | first; people | selectattr('age', '==', 30) | list | length
n is odd; n is even; n is divisibleby 7
n is divisibleby(2); n is not none; n is eq 7 and n is ne(8); n is in l
n is lt 7; n is le 7; n is gt 7; n is ge 7
false is sameas false; 0 is sameas false; 'a1' is lower; '1' is upper
range(3) | list; range(1, 9, 3) | list; range(3, -1, -1) | list; range(5, 1) | list; range(9)[2::3] | list
!range(1, 2, 0); !range(100001); !range('a'); dict(a=1); dict(d, z=2); dict([('a', 1)]); namespace(a=1).a
namespace(d).z; namespace().x; strftime_now('%%|'); strftime_now('%d %b %Y') | length; strftime_now('')
!raise_exception('no'); !1 +; !(1; !1 2; !a b; !'a; !$; !l[; !{1}; !n |; !n is; !d.; !'\x4'; !1 | nonsense
"""

KINDS = (
    "defined undefined none boolean true false integer float number string mapping sequence iterable callable"
)
SUBJECTS = "missing nothing true false 0 1 1.0 s l d (1,) range(2) l|select namespace() range"

TEMPLATES = [
    "",
    "a\n",
    "a\n\n",
    "a\r\nb\rc{{ 'x\r\ny' }}\r\n",
    "{ { } {a} %} }} #} \0",
    "{{ 'a\\\nb' }}",
    "{% raw %}\n{{ x }}{% if %}\n  {% endraw %}\nb {%- raw -%} c {%- endraw -%} d",
    "{% if 0 %}a{% elif 0 %}b{% elif 1 %}c{% else %}d{% endif %}{% if 0: %}e{% else: %}f{% endif %}",
    "{% if 0 %}{% else %}{% if 1 %}a{% endif %}b{% endif %}",
    "{% if 0 %}" + "{% elif 0 %}" * 600 + "{% else %}z{% endif %}",
    "{% if 0 %}{{ 1 | nonsense }}{% endif %}",
    "{% for x in l %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop['length']] }}"
    "{% endfor %}",
    "{% for x in l if x > 1 %}{{ [loop.first, loop.last, loop.previtem, loop.nextitem, loop.length] }}"
    "{% endfor %}",
    "{% for a in 'é😀' %}{% for b in d %}{{ a }}{{ b }}{{ loop.index }}{% endfor %}"
    "{{ loop.index }}{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }}{% endfor %}"
    "{% for a, (b, c) in [(1, 'xy')] %}{{ c }}{% endfor %}",
    "{% for x in missing %}a{% else %}b{% endfor %}{% for x in 1, 2 %}{{ x }}{% else %}c{% endfor %}{{ x }}",
    "{% for x in l %}{% if x == 1 %}{% continue %}{% elif x == 2 %}{% break %}{% endif %}{{ x }}{% endfor %}",
    "{% for x in l %}{% break %}{% else %}else{% endfor %}",
    "{% for x in l %}{{ x }}{% for y in [] %}{% else %}{% break %}{% endfor %}{% endfor %}",
    "{% for x in l %}{{ n }}{% set n = n + x %}{{ n }} {% endfor %}{{ n }}",
    "{% for x in l %}{% if loop.first %}{% set y = 1 %}{% endif %}[{{ y }}]{% endfor %}",
    "{% set f = namespace(on=1) %}{% for x in l if f.on %}{{ x }}{% set f.on = x != 1 %}{% endfor %}",
    "{% set a, b = 1, 2 %}{% set a, b = b, a %}{% if 1 %}{% set c = 3 %}{% endif %}{{ a, b, c }}",
    "{% set a = 'x' + s %}{% set b = a + '1' %}{% set c = a + '2' %}{{ a, b, c, b + b, b }}",
    "{% set a = l + [0] %}{% set b = a + [1] %}{% set c = a + [2] %}{{ a, b, c, b + b, b }}",
    "{% set x | trim | upper %} a{% set n = 1 %}{{ n }} {% endset %}[{{ x }}]{{ n }}",
    "{% filter upper | replace('A', '-') %}ab{{ n }}{% endfilter %}",
    "{% generation %}{% set n = 1 %}{{ n }}{% endgeneration %}{{ n }}",
    "{% macro m(a, b=a + 1, c=none) %}{{ a, b, c }}{% endmacro %}"
    "{{ m(1) }}{{ m(1, c=2) }}{{ m(b=0) | length }}",
    "{% macro m() %}{{ x }}{{ y }}{% set n = 0 %}{% endmacro %}{% set y = 2 %}"
    "{% for x in l %}{{ m() }}{% endfor %}{{ n }}",
    "{% macro f(i) %}{{ i }}{{ f(i - 1) if i }}{% endmacro %}{% set g = f %}{{ g(40) }}",
    "{% macro a(x) %}{% macro b() %}{{ x }}{% endmacro %}{{ b() }}{% endmacro %}{{ a(1) ~ a(2) }}",
]

FAILING_TEMPLATES = [
    "{% if 1 %}",
    "{% endif %}",
    "{% else %}",
    "{% for x in l %}{% endif %}",
    "{% if 1 %}{% else %}{% elif 1 %}{% endif %}",
    "{% break %}",
    "{% for x in l %}{% macro m() %}{% continue %}{% endmacro %}{% endfor %}",
    "{% %}",
    "{{ }}",
    "{{ 1",
    "{# a",
    "{% raw %}a",
    "{% for x in n %}{% endfor %}",
    "{% for x in nothing %}{% endfor %}",
    "{% for a, b in [l] %}{% endfor %}",
    "{% set d.z = 1 %}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, 2) }}",
    "{% macro m(a) %}{% endmacro %}{{ m(1, a=2) }}",
    "{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}",
]
