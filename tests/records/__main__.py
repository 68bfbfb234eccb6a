from tests.records import api_reference, form_outlines, model_table, option_reference, public_names

for record in (form_outlines, model_table, option_reference, public_names, api_reference):
    record.PATH.write_text(record.generate(), encoding="utf-8")
